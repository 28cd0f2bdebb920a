"""run_unittest.py FOLDER PATTERN: fails if it finds no test, and exits with 77 after a skip."""

import sys
import unittest

result = unittest.TextTestRunner().run(unittest.defaultTestLoader.discover(*sys.argv[1:]))
for test, reason in result.skipped:
    print(f"skipped {test}: {reason}")
sys.exit(1 if not result.wasSuccessful() or result.testsRun == 0 else 77 if result.skipped else 0)
