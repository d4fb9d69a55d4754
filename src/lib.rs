//! A cache server that speaks memcached's, ROMA's and Redis's protocols on one port.
