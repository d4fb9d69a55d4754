# Sidekiq jobs, and a program that queues them for a worker. REDIS_URL names the server.
require "sidekiq"
require "sidekiq/api"
require "sidekiq/scheduled"

class Note
  include Sidekiq::Worker

  def perform(word)
    raise "as asked" if word == "fail"
    Sidekiq.redis { |redis| redis.sadd("done", [word]) }
  end
end

def await(what)
  deadline = Time.now + 60
  sleep 0.02 until yield || (Time.now > deadline && abort("never saw #{what}"))
end

if $PROGRAM_NAME == __FILE__
  await("the worker's heartbeat") { Sidekiq::ProcessSet.new.count == 1 }
  Note.perform_bulk((1..50).map { |number| [number.to_s] })
  Note.perform_async("fail")
  Note.perform_in(0.2, "soon")
  Note.perform_in(3600, "distant")
  await("the jobs done") do
    # The worker's own poller first sleeps for ten seconds or more.
    Sidekiq::Scheduled::Enq.new.enqueue_jobs(["schedule"])
    Sidekiq.redis { |redis| redis.scard("done") } == 51
  end
  await("the failed job") { Sidekiq::RetrySet.new.map(&:args) == [["fail"]] }
  Sidekiq::RetrySet.new.kill_all
  stats = Sidekiq::Stats.new
  sizes = [stats.enqueued, stats.scheduled_size, stats.retry_size, stats.dead_size, stats.processes_size]
  abort "the sizes are #{sizes}" unless sizes == [0, 1, 0, 1, 1]
  puts "done"
end
