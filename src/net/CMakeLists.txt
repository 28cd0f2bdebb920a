peerlane_library(peerlane_net
  SOURCES address.cpp crypto.cpp handshake.cpp network.cpp socket_file.cpp uninherited.cpp
  USES peerlane_base OpenSSL::SSL OpenSSL::Crypto)
