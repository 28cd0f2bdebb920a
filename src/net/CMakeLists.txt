peerlane_library(peerlane_net
  SOURCES address.cpp crypto.cpp handshake.cpp network.cpp socket_file.cpp uninherited.cpp
  USES peerlane_base OpenSSL::SSL OpenSSL::Crypto)
if(PEERLANE_SANITIZE)
  # ThreadSanitizer cannot follow these fences, and Asio's locks give the same order.
  target_compile_definitions(peerlane_net PRIVATE BOOST_ASIO_DISABLE_FENCED_BLOCK)
endif()
