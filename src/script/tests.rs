use std::ops::ControlFlow;
use std::time::Duration;

use super::interpreter::MAX_IDLE_TICKS;
use super::*;

const AMPLE: Duration = Duration::from_secs(600);
const MAX_PARTS: usize = 10;

/// Its commands are `stop`, `fail`, `sleep`, `huge`, `echo` (whose other words are its reply), and any other, which counts the calls.
#[derive(Default)]
struct TestHost {
    calls: usize,
    extra_time: Duration,
    extensions: usize,
}

impl Host for TestHost {
    fn call(&mut self, words: &[&[u8]], _: bool, reply: &mut Vec<u8>) -> ControlFlow<()> {
        self.calls += 1;
        match words[0] {
            b"stop" => return ControlFlow::Break(()),
            b"fail" => reply.extend(b"-ERR failed\r\n"),
            b"echo" => reply.extend(words[1..].concat()),
            b"huge" => reply.extend([&b"$70000000\r\n"[..], &vec![0; 70_000_000], b"\r\n"].concat()),
            name => {
                if name == b"sleep" {
                    std::thread::sleep(Duration::from_millis(150));
                }
                reply.extend(format!(":{}\r\n", self.calls).bytes());
            }
        }
        ControlFlow::Continue(())
    }

    fn extra_time(&mut self) -> Duration {
        self.extensions += 1;
        self.extra_time
    }
}

impl Sink for Vec<String> {
    fn write(&mut self, part: Part) -> Result<(), String> {
        self.push(format!("{part:?}"));
        if self.len() > MAX_PARTS { Err("ERR too large".into()) } else { Ok(()) }
    }
}

fn load(source: &str) -> Script {
    Script::load(source.as_bytes(), &ScriptCache::default()).unwrap()
}

fn run(script: &Script, time_limit: Duration, host: &mut TestHost) -> Result<String, Failure> {
    let mut parts = Vec::new();
    script.run(Invocation { keys: &[], args: &[], time_limit }, host, &mut parts).map(|()| parts.join(" "))
}

#[test]
fn a_failure_says_whose_it_is() {
    let cases = [
        ("error('mine')", false, "ERR user_script:1: mine"),
        ("redis.call('fail')", false, "ERR failed"),
        ("pcall(string.rep, 'x', 2^30)", true, "ERR Script exceeded the memory limit"),
        ("redis.call()", false, "ERR Please specify at least one argument"),
        ("redis.call('count', {})", false, "ERR Lua redis lib command arguments must be"),
        (
            r"local t, reply = {}, '*5000\r\n' .. ('*0\r\n'):rep(5000)
              while true do t[#t + 1] = redis.pcall('echo', reply) end",
            true,
            "ERR Script exceeded the memory limit",
        ),
        ("redis.pcall('huge')", true, "ERR Script exceeded the memory limit"),
        ("return {('x'):rep(20):byte(1, 20)}", true, "ERR too large"),
    ];
    for (source, is_limit, start) in cases {
        match (run(&load(source), AMPLE, &mut TestHost::default()), is_limit) {
            (Err(Failure::Limit(line)), true) | (Err(Failure::Script(line)), false) => {
                assert!(line.starts_with(start), "{source}: {line}")
            }
            (other, _) => panic!("{source}: {other:?}"),
        }
    }
}

#[test]
fn short_and_long_replies_become_the_same_values() {
    for len in [0, 32_000, 33_000] {
        let script = load(&format!(
            r"local text = ('x'):rep({len})
              local r = redis.call('echo', '*6\r\n:', -2^40, '\r\n+OK\r\n-ERR ', 0.5, '\r\n$-1\r\n*2\r\n*0\r\n*-1\r\n$',
                                   #text, '\r\n', text, '\r\n')
              return #r == 6 and r[1] == -2^40 and r[2].ok == 'OK' and r[3].err == 'ERR 0.5' and r[4] == false
                  and #r[5][1] == 0 and r[5][2] == false and r[6] == text"
        ));
        assert_eq!(run(&script, AMPLE, &mut TestHost::default()).unwrap(), "Integer(1)", "{len} bytes");
    }
}

#[test]
fn a_stop_cannot_be_caught_and_keeps_the_interpreter() {
    let cases = [
        "redis.call('stop')",
        "redis.pcall('stop')",
        "pcall(pcall, redis.call, 'stop')",
        "xpcall(function() redis.call('stop') end, function() redis.call('count') end)",
        "pcall(table.sort, {1, 2}, function() redis.pcall('stop') end)",
    ];
    for source in cases {
        let mut host = TestHost::default();
        let script = load(&format!("{source} redis.call('count')"));
        let identity = || run(&load("return tostring(redis) .. math.pi"), AMPLE, &mut TestHost::default()).unwrap();
        let before = identity();
        assert_eq!(run(&script, AMPLE, &mut host), Err(Failure::Stopped), "{source}");
        assert_eq!(host.calls, 1, "{source}");
        assert_eq!(identity(), before, "{source}");
    }
}

#[test]
fn a_script_runs_again_after_a_stop_and_in_a_new_interpreter() {
    let script = load("local n = redis.call('count') if n == 1 then redis.call('stop') end return n");
    let host = &mut TestHost::default();
    assert_eq!(run(&script, AMPLE, host), Err(Failure::Stopped));
    for expected in ["Integer(3)", "Integer(4)"] {
        assert_eq!(run(&script, AMPLE, host).unwrap(), expected);
        assert!((0..MAX_IDLE_TICKS).all(|_| !release_if_idle()));
    }
    assert!(release_if_idle());
    assert!(!release_if_idle());
    assert_eq!(run(&script, AMPLE, host).unwrap(), "Integer(5)");
}

#[test]
fn the_host_extends_the_time_limit_once() {
    let host = &mut TestHost { extra_time: Duration::from_millis(20), ..TestHost::default() };
    let failure =
        run(&load("while true do pcall(function() while true do end end) end"), Duration::from_millis(5), host);
    assert!(matches!(&failure, Err(Failure::Limit(line)) if line.contains("time limit of 25 ms")), "{failure:?}");
    assert_eq!(host.extensions, 1);
}

#[test]
fn time_off_the_processor_does_not_count() {
    let host = &mut TestHost::default();
    let script = load("for i = 1, 4 do redis.call('sleep') end");
    assert_eq!(run(&script, Duration::from_millis(200), host).unwrap(), "Null");
    assert_eq!(host.extensions, 0);
}
