# Usage: dalli.rb HOST:PORT. Prints what each call returned, as JSON.
require "dalli"
require "json"

cache = Dalli::Client.new(ARGV[0], socket_timeout: 20)
cache.multi do
  cache.set("list", [1, "two"], 100)
  cache.set("doomed", 1)
  cache.delete("doomed")
end
cache.set("word", "b", 0, raw: true)
cache.append("word", "c")
cache.prepend("word", "a")
seen = {
  many: cache.get_multi("word", "doomed", "list"),
  add: [cache.add("word", "x"), cache.add("new", "x")].map { |stored| !!stored },
  cas: [!!cache.cas("new") { |old| old + "y" }, cache.gat("new", 100)],
  count: [cache.incr("number", 5, 0, 10), cache.incr("number", 5), cache.decr("absent")],
  touch: [cache.touch("word", 100), cache.touch("absent", 100)],
  items: cache.stats[ARGV[0]]["curr_items"],
  flush: [cache.flush, cache.get("word")]
}
puts JSON.generate(seen)
