//! Following a Redis, whose part is played here byte by byte. The interop tests follow real ones.

use std::net::TcpListener;

use ostia::protocol::resp::COMMANDS;

use crate::import::file_of;
use crate::support::Client;
use crate::support::client::{Resp, resp_command};
use crate::support::program::{Program, eventually, ostia};

struct Redis {
    listener: TcpListener,
    link: Client,
    offset: usize,
}

/// Answers the replica's greeting, and returns the words of its `PSYNC`.
fn greet(listener: &TcpListener) -> (Client, String) {
    let mut link = Client::over(listener.accept().unwrap().0);
    loop {
        let words: Vec<_> = link.resp().into_array().iter().map(Resp::text).collect();
        match words[0].as_str() {
            "PING" => link.send("+PONG\r\n"),
            "REPLCONF" => link.send("+OK\r\n"),
            "PSYNC" => return (link, words[1..].join(" ")),
            _ => link.send("-ERR unknown command\r\n"),
        };
    }
}

impl Redis {
    /// With a replica that has asked for a copy.
    fn start(flags: &[&str]) -> (Self, Program) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let program = Program::start(ostia(flags).args(["--replica-of", &listener.local_addr().unwrap().to_string()]));
        let (link, asked) = greet(&listener);
        assert_eq!(asked, "? -1");
        (Self { listener, link, offset: 100 }, program)
    }

    fn with_copy(flags: &[&str], file: &[u8]) -> (Self, Program) {
        let (mut redis, program) = Self::start(flags);
        redis.link.send(format!("\n+FULLRESYNC first 100\r\n\n\n${}\r\n", file.len())).send(file);
        (redis, program)
    }

    fn accept(&mut self) -> String {
        let asked;
        (self.link, asked) = greet(&self.listener);
        asked
    }

    fn send(&mut self, lines: &[&str]) -> &mut Self {
        let bytes: Vec<_> = lines.iter().flat_map(|line| resp_command(&Vec::from_iter(line.split(' ')))).collect();
        self.offset += bytes.len();
        self.link.send(bytes);
        self
    }

    /// Returns once the replica has acknowledged all that was sent.
    fn settle(&mut self) {
        self.send(&["REPLCONF GETACK *"]);
        while self.link.line() != self.offset.to_string() {}
    }
}

fn keys(client: &mut Client) -> Vec<String> {
    let mut keys: Vec<_> = client.run("KEYS *").into_array().iter().map(Resp::text).collect();
    keys.sort();
    keys
}

fn await_stop(program: &Program, reason: &str) {
    let mut client = program.connect();
    eventually(|| client.run("INFO replication").text().contains(reason));
    assert!(matches!(client.run("GET k"), Resp::Error(line) if line.starts_with("LOADING")));
    assert_eq!(client.run("REPLICAOF NO ONE"), Resp::ok());
    assert_eq!(client.run("DBSIZE"), Resp::Int(0), "nothing of an import that has stopped is kept");
}

#[test]
fn a_copy_between_marks_is_followed_by_commands_in_the_database_that_it_names() {
    let ((mut redis, program), mark) = (Redis::start(&[]), "m".repeat(40));
    let file = [b"REDIS0011\xfa\x0erepl-stream-db\xc0\x02", &file_of(&[(2, b"k", b"1")])[9..]].concat();
    redis.link.send(format!("+FULLRESYNC first 100\r\n$EOF:{mark}\r\n")).trickle(file).send(mark);
    redis.send(&["INCR k", "PING", "HSETEX h KEEPTTL FIELDS 1 f 1.5", "COPY k k DB 0"]).settle();
    let mut client = program.connect();
    assert_eq!(client.run("GET k"), Resp::bulk("2"));
    client.run("SELECT 2");
    assert_eq!(client.run("HGET h f"), Resp::bulk("1.5"));
    assert_eq!(client.info("slave_repl_offset"), redis.offset);
}

#[test]
fn a_break_resumes_before_the_transaction_that_it_cut() {
    let (mut redis, program) = Redis::with_copy(&[], &file_of(&[(0, b"k", b"1")]));
    redis.send(&["SELECT 0", "INCR k"]).settle();
    let (mut client, whole) = (program.connect(), redis.offset);
    redis.send(&["MULTI", "INCR k", "SELECT 1"]).link.send("*2\r\n$4\r\nIN").half_close();
    assert_eq!(redis.accept(), format!("first {}", whole + 1));
    assert_eq!(client.run("GET k"), Resp::bulk("2"));

    redis.offset = whole;
    redis.link.send("+CONTINUE second\r\n");
    redis.send(&["MULTI", "INCR k", "SELECT 1", "INCR k", "EXEC"]).settle();
    assert_eq!(client.run("GET k"), Resp::bulk("3"));
    redis.link.half_close();
    assert_eq!(redis.accept(), format!("second {}", redis.offset + 1));

    // Half a copy is nothing to resume from, or to read.
    redis.link.send("+FULLRESYNC third 5\r\n$99\r\n").send(&file_of(&[(0, b"k", b"new")])[..27]).half_close();
    assert_eq!(redis.accept(), "? -1");
    assert!(matches!(client.run("GET k"), Resp::Error(line) if line.starts_with("LOADING")));
}

#[test]
fn a_slow_transaction_has_every_lock_that_its_commands_ask_for() {
    let (mut redis, program) = Redis::with_copy(&[], &file_of(&[(0, b"k", b"1")]));
    redis.send(&["MULTI", "PEXPIREAT k 4102444800000", "SETRANGE slow 9000000 v", "BITOP NOT slow slow"]);
    redis.send(&["COPY k copy DB 1", "MOVE k 1", "RPUSH l k", "SORT l BY weight:* STORE sorted", "EXEC"]).settle();
    let mut client = program.connect();
    assert_eq!(keys(&mut client), ["l", "slow", "sorted"]);
    client.run("SELECT 1");
    assert_eq!(keys(&mut client), ["copy", "k"]);
}

#[test]
fn a_key_outlasts_its_deadline_until_the_primary_removes_it() {
    let file = [b"REDIS0011\xfc\x01\0\0\0\0\0\0\0", &file_of(&[(0, b"copied", b"1")])[11..]].concat();
    let (mut redis, program) = Redis::with_copy(&[], &file);
    redis.send(&["SET set 1 PXAT 1", "RPUSH list a", "PEXPIREAT list 1", "RPUSH list b"]).settle();
    let mut client = program.connect();
    assert_eq!(client.run("EXISTS copied set list"), Resp::Int(0));
    redis.send(&["PERSIST copied", "INCR set", "PERSIST set", "PEXPIREAT list 4102444800000"]).settle();
    assert_eq!(client.run("MGET copied set"), Resp::bulks(&["1", "2"]));
    assert_eq!(client.run("LRANGE list 0 -1"), Resp::bulks(&["a", "b"]));
    // An empty result removes its key, and the primary says no more about that.
    redis.send(&["BITOP OR set none", "SET set 3 KEEPTTL"]).settle();
    assert_eq!(client.run("GET set"), Resp::bulk("3"));
}

#[test]
fn nothing_is_built_on_a_key_that_was_left_out() {
    let (large, long) = (format!("SET large {}", "v".repeat(5 << 20)), format!("SET {} v", "k".repeat(70_000)));
    let flags = ["-m", "8", "-F", "--import-skip", "types,limits"];
    let (mut redis, mut program) = Redis::with_copy(&flags, &file_of(&[(16, b"high", b"1")]));
    let mut client = program.connect();
    let steps: [(&[&str], &[&str]); 7] = [
        (&["HSET h a 1", "HPEXPIREAT h 4102444800000 FIELDS 1 a", "HSET h b 2", "SADD s a"], &["s"]),
        (&[&large, "APPEND large v", &long, "SETRANGE grown 3000000 v", "APPEND grown v"], &["s"]),
        (&["SELECT 16", "MOVE high 0", "SELECT 0", "APPEND high 1", "SET high 2 XX", "APPEND high 3"], &["s"]),
        (&["RENAME h moved", "HSET moved c 3", "HSET h new 1", "COPY moved s REPLACE", "HSET s d 4"], &["h"]),
        (&["DEL moved", "SADD moved a", "SET large small", "SUNIONSTORE s moved"], &["h", "large", "moved", "s"]),
        (
            &["XGROUP CREATE x group $ MKSTREAM", "RENAME x s", "ZUNIONSTORE z 1 moved AGGREGATE NEW"],
            &["h", "large", "moved"],
        ),
        (&["FLUSHALL", "RPUSH s a", "RPUSH z a"], &["s", "z"]),
    ];
    for (step, (commands, expected)) in steps.into_iter().enumerate() {
        redis.send(commands).settle();
        assert_eq!(keys(&mut client), expected, "step {step}");
    }
    drop(redis);
    program.await_log("\"h\" (written by HPEXPIREAT)");
}

#[test]
fn a_loss_that_is_not_allowed_stops_the_import() {
    let cases: [(&[&str], _, _); 3] = [
        (&["MULTI", "SET k 2", "XADD events 1-1 f v", "EXEC"], "--import-skip types", "\"events\" (written by XADD)"),
        (&["SETRANGE k 3000000 v"], "--import-skip limits", "\"k\" (over the value limit"),
        (&["SELECT 16", "SET k 1"], "--import-skip limits", "\"k\" in database 16"),
    ];
    for (commands, cure, named) in cases {
        let (mut redis, mut program) = Redis::with_copy(&["-m", "8"], &file_of(&[(0, b"k", b"1")]));
        redis.send(commands);
        program.await_log(named);
        await_stop(&program, cure);
    }
    let (_redis, program) = Redis::with_copy(&[], b"REDIS0011\0\x01k\x01v\xffchecksum");
    await_stop(&program, "its checksum is wrong");
}

#[test]
fn writes_that_do_not_fit_are_left_out_or_stop_the_import_and_evict_nothing() {
    let pushes: Vec<_> = (0..120).map(|number| format!("RPUSH list{} {}", number % 12, "v".repeat(100_000))).collect();
    let pushes: Vec<_> = pushes.iter().map(String::as_str).collect();
    let (mut redis, program) = Redis::with_copy(&["-m", "8", "--import-skip", "memory"], &file_of(&[]));
    redis.send(&pushes).settle();
    let mut client = program.connect();
    let kept = keys(&mut client);
    assert!((4..9).contains(&kept.len()), "{kept:?}");
    kept.iter().for_each(|key| assert_eq!(client.call(&["LLEN", key]), Resp::Int(10), "{key}"));
    // What a flush has freed is room again at once.
    redis.send(&["FLUSHALL"]).send(&pushes[..50]).settle();
    assert_eq!((keys(&mut client).len(), client.info("evicted_keys")), (12, 0));

    let (redis, program) = Redis::with_copy(&["-m", "8"], &file_of(&[]));
    // It hangs up partway.
    let _ = pushes.iter().try_for_each(|line| {
        std::io::Write::write_all(&mut redis.link.stream(), &resp_command(&Vec::from_iter(line.split(' '))))
    });
    await_stop(&program, "--import-skip memory");
}

#[test]
fn bytes_that_are_no_command_only_break_the_link() {
    let (mut redis, program) = Redis::with_copy(&[], &file_of(&[(0, b"k", b"1")]));
    for bytes in ["hello\r\n", "*0\r\n", "*1\r\n$-1\r\n", "*1\r\n$1\r\nabc", "*99999999999999999999999999\r\n"] {
        redis.settle();
        redis.link.send(bytes);
        assert_eq!(redis.accept(), format!("first {}", redis.offset + 1), "{bytes:?}");
        redis.link.send("+CONTINUE\r\n");
    }
    redis.settle();
    assert_eq!(program.connect().run("GET k"), Resp::bulk("1"));
}

#[test]
fn every_command_survives_awkward_arguments_from_a_primary() {
    let words = ["k", "l", "", "0", "1", "-1", "9223372036854775807", "*", "db", "store", "by", "fields", "left"];
    let (mut redis, program) = Redis::with_copy(&["--import-skip", "types,limits"], &file_of(&[]));
    let (mut subscriber, mut random) = (program.connect(), fastrand::Rng::with_seed(1));
    let ends_the_stream = ["multi", "exec", "eval", "evalsha", "cluster", "select"];
    for command in
        COMMANDS.iter().filter(|command| !command.is_subcommand() && !ends_the_stream.contains(&command.name))
    {
        for round in 0..20 {
            let mut request = vec![command.name];
            let len = usize::from(command.arity.unsigned_abs()).saturating_add_signed([0, 0, 1, 2, -1][round % 5]);
            request.resize_with(len.max(2), || words[random.usize(..words.len())]);
            redis.send(&["FLUSHALL", ["SET k 1", "RPUSH k 1", "SADD k 1"][round % 3], &request.join(" ")]);
        }
    }
    redis.settle();
    subscriber.run("SUBSCRIBE news");
    redis.send(&["MULTI", "SET k 1", "PUBLISH news done", "EXEC"]);
    assert_eq!(subscriber.resp(), Resp::bulks(&["message", "news", "done"]));
}
