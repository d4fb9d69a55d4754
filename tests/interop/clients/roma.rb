# Reads ostia's replies with Ruby's own Marshal, JSON and inspect, as ROMA's Ruby client does.
# usage: roma.rb HOST PORT. Prints how many of its keys each node of the routing table was given.
require "digest"
require "json"
require "socket"

module Roma
  module Routing
    class RoutingData
      attr_reader :dgst_bits, :div_bits, :rn, :nodes, :v_idx
    end
  end
end

def check(actual, expected)
  raise "want #{expected.inspect}, got #{actual.inspect}" unless actual == expected
end

def block(socket, length)
  socket.read(length + 2).delete_suffix("\r\n")
end

# The data blocks of a reply that ends in END.
def values(socket, request)
  socket.write(request)
  blocks = []
  while (line = socket.gets) != "END\r\n"
    blocks << block(socket, Integer(line.split[3]))
  end
  blocks
end

def store(socket, line, data)
  socket.write("#{line} #{data.bytesize}\r\n", data, "\r\n")
  check(socket.gets, "STORED\r\n")
end

seed = TCPSocket.new(ARGV[0], ARGV[1])
seed.write("routingdump\r\n")
table = Marshal.load(block(seed, Integer(seed.gets)))
check(seed.gets, "END\r\n")
seed.write("routingdump json\r\n")
shape = { "dgst_bits" => table.dgst_bits, "div_bits" => table.div_bits, "rn" => table.rn }
check(JSON.parse(seed.gets), [shape, table.nodes, table.v_idx.transform_keys(&:to_s)])
check(table.v_idx.size, 2**table.div_bits)

sockets = table.nodes.to_h { |id| [id, TCPSocket.new(*id.split("_")).binmode] }
random = Random.new(1)
owners = Array.new(300) do |number|
  name = "key#{number}"
  low_bits = table.dgst_bits - table.div_bits
  digest = Digest::SHA1.hexdigest(name).hex % 2**table.dgst_bits
  owner = table.v_idx.fetch(digest >> low_bits << low_bits).first
  socket = sockets.fetch(owner)

  ascii = random.bytes(40).bytes.map { |byte| (byte % 128).chr }.join
  elements = [ascii, "\#{raise} \#$0 \#@a \"\\ あ".b, random.bytes(40)]
  elements.each { |element| store(socket, "alist_push list:#{name}\eroma", element) }
  _, text = values(socket, "alist_to_s list:#{name}\eroma\r\n")
  check(eval(text).map(&:b), elements)
  json, = values(socket, "alist_to_json list:#{name} 0..1\r\n")
  check(JSON.parse(json).map(&:b), elements.first(2))

  counts = { "a" => random.rand(2**(number % 64)), "b" => -random.rand(2**(number % 64)) }
  items = counts.map { |pair| pair.join(":") }.join(",")
  dump, = values(socket, "mapcount_countup_ms #{name}\eroma 0 #{items.size}\r\n#{items}\r\n\r\n")
  json, = values(socket, "mapcount_get #{name}\eroma\r\n\r\n")
  check(JSON.parse(json).except("last_updated_date"), counts)
  check(dump, Marshal.dump(JSON.parse(json)))
  owner
end
puts JSON.generate(owners.tally)
