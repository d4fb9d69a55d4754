# Three ostia nodes behind one address, for Redis clients:
#   nutcracker --conf-file redis.yml --stats-addr 127.0.0.1
ostia:
  listen: 127.0.0.1:22122
  redis: true
  hash_tag: "{}"
  hash: murmur
  distribution: ketama
  timeout: 400
  # Ejecting a node moves its keys to the others, and back when it returns, so old values can
  # reappear. Without ejection its keys give errors while it is down.
  auto_eject_hosts: false
  servers:
    # The name decides which keys a node holds, so its address can change.
    - 127.0.0.1:11211:1 node1
    - 127.0.0.1:11212:1 node2
    - 127.0.0.1:11213:1 node3
