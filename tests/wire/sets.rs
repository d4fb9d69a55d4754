//! Sets and sorted sets among the rest: limits, transactions, the other protocols and restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;

use fastrand::Rng;
use ostia::store::WhenFull;
use rustix::process::Signal;

use crate::resp::assert_refused;
use crate::restart::{place, start, stop};
use crate::support::client::{Resp, resp_command};
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

fn texts(reply: Resp) -> Vec<String> {
    reply.into_array().iter().map(Resp::text).collect()
}

fn sorted(reply: Resp) -> Vec<String> {
    let mut texts = texts(reply);
    texts.sort();
    texts
}

fn count(number: usize) -> Resp {
    Resp::Int(number as i64)
}

/// Gives the set `s` and the sorted set `z`, with this suffix, members of 20 bytes.
fn fill(client: &mut Client, suffix: &str, numbers: std::ops::Range<usize>) {
    let [set, sorted] = [false, true].map(|has_scores| {
        let member =
            |number: usize| if has_scores { format!(" {number} {number:020}") } else { format!(" {number:020}") };
        numbers.clone().map(member).collect::<String>()
    });
    assert_eq!(client.run(&format!("SADD s{suffix}{set}")), count(numbers.len()));
    assert_eq!(client.run(&format!("ZADD z{suffix}{sorted}")), count(numbers.len()));
}

/// Two sets and two sorted sets. Scores are in quarters, which any way of printing gets right.
#[derive(Clone, Default)]
struct Model {
    sets: [BTreeSet<String>; 2],
    rankings: [BTreeMap<String, i32>; 2],
}

fn score_text(quarters: i32) -> String {
    (f64::from(quarters) / 4.0).to_string()
}

impl Model {
    fn ranked(&self, key: usize) -> Vec<(i32, String)> {
        let mut ranked: Vec<_> = self.rankings[key].iter().map(|(name, &score)| (score, name.clone())).collect();
        ranked.sort();
        ranked
    }

    fn with_scores<'a>(ranked: impl Iterator<Item = &'a (i32, String)>) -> Resp {
        Resp::bulks(&ranked.flat_map(|(score, name)| [name.clone(), score_text(*score)]).collect::<Vec<_>>())
    }

    /// Applies a random command, and gives it with Redis's reply.
    fn step(&mut self, rng: &mut Rng) -> (String, Resp) {
        let name = |rng: &mut Rng| match rng.usize(..500) {
            number if number % 50 == 0 => format!("{number:0300}"),
            number => format!("m{number}"),
        };
        let (key, one, score) = (rng.usize(..2), name(rng), rng.i32(-40..40));
        let many: Vec<_> = (0..rng.choice([1, 1, 3, 90]).unwrap()).map(|_| name(rng)).collect();
        let (ranked, other, list) = (self.ranked(key), 1 - key, many.join(" "));
        let (set, ranking) = (&mut self.sets[key], &mut self.rankings[key]);
        match rng.u8(..29) / 2 {
            0 | 1 => (format!("SADD s{key} {list}"), count(many.iter().filter(|&it| set.insert(it.clone())).count())),
            2 => (format!("SREM s{key} {list}"), count(many.iter().filter(|&it| set.remove(it)).count())),
            3 => {
                let is_moved = set.remove(&one);
                self.sets[other].extend(is_moved.then(|| one.clone()));
                (format!("SMOVE s{key} s{other} {one}"), count(is_moved.into()))
            }
            4 => {
                let [own, other_set] = [key, other].map(|key| &self.sets[key]);
                let choices = [("UNION", own | other_set), ("INTER", own & other_set), ("DIFF", own - other_set)];
                let operation;
                (operation, self.sets[key]) = rng.choice(choices).unwrap();
                (format!("S{operation}STORE s{key} s{key} s{other}"), count(self.sets[key].len()))
            }
            5..=7 => {
                let pairs: Vec<_> = many.iter().map(|it| (it, rng.i32(-40..40))).collect();
                let added = pairs.iter().filter(|&&(it, score)| ranking.insert(it.clone(), score).is_none()).count();
                let words: String = pairs.iter().map(|(it, score)| format!(" {} {it}", score_text(*score))).collect();
                (format!("ZADD z{key}{words}"), count(added))
            }
            8 => {
                let sum = *ranking.entry(one.clone()).and_modify(|old| *old += score).or_insert(score);
                (format!("ZINCRBY z{key} {} {one}", score_text(score)), Resp::bulk(score_text(sum)))
            }
            9 => (format!("ZREM z{key} {list}"), count(many.iter().filter_map(|it| ranking.remove(it)).count())),
            10 => (format!("ZRANK z{key} {one}"), ranked.iter().position(|it| it.1 == one).map_or(Resp::Nil, count)),
            11 => {
                let members = ranked.iter().rev().filter(|it| it.0 < score).skip(2).take(60);
                let command = format!("ZRANGE z{key} ({} -inf BYSCORE REV LIMIT 2 60 WITHSCORES", score_text(score));
                (command, Self::with_scores(members))
            }
            12 => {
                let popped = ranked.iter().take(many.len()).inspect(|it| _ = ranking.remove(&it.1));
                (format!("ZPOPMIN z{key} {}", many.len()), Self::with_scores(popped))
            }
            13 => {
                ranking.retain(|_, own| *own < score);
                (format!("ZREMRANGEBYSCORE z{key} {} +inf", score_text(score)), count(ranked.len() - ranking.len()))
            }
            _ => {
                self.sets[other].iter().for_each(|it| *ranking.entry(it.clone()).or_default() += 8);
                (format!("ZUNIONSTORE z{key} 2 z{key} s{other} WEIGHTS 1 2"), count(ranking.len()))
            }
        }
    }

    #[track_caller]
    fn check(&self, client: &mut Client) {
        for key in 0..2 {
            assert!(sorted(client.run(&format!("SMEMBERS s{key}"))).iter().eq(&self.sets[key]));
            let reply = client.run(&format!("ZRANGE z{key} 0 -1 WITHSCORES"));
            assert_eq!(reply, Self::with_scores(self.ranked(key).iter()));
        }
        let lens = self.sets.iter().map(BTreeSet::len).chain(self.rankings.iter().map(BTreeMap::len));
        assert_eq!(client.run("DBSIZE"), count(lens.filter(|&len| len > 0).count()));
    }
}

#[test]
fn random_commands_match_a_model_through_undone_transactions_and_restarts() {
    let ((_folder, file), mut model, mut rng) = (place(), Model::default(), Rng::with_seed(1));
    let mut largest = [0; 2];
    for _ in 0..4 {
        let program = start(&file, &[]);
        let mut client = program.connect();
        for step in 0..1500 {
            if step % 25 == 0 {
                let mut undone = model.clone();
                let mut commands: Vec<_> = (0..20).map(|_| undone.step(&mut rng).0).collect();
                // With DBSIZE the transaction has the whole store, and holds its shards in another way.
                commands.extend(rng.bool().then(|| "DBSIZE".into()));
                commands.push("SETRANGE long 500000000 x".into());
                assert_refused(client.transaction(&Vec::from_iter(commands.iter().map(String::as_str))), "ERR string");
                model.check(&mut client);
            }
            let (command, expected) = model.step(&mut rng);
            let reply = if rng.u8(..4) > 0 {
                client.run(&command)
            } else {
                client.transaction(&[&command]).into_array().remove(0)
            };
            assert_eq!(reply, expected, "{command}");
            largest = [largest[0].max(model.sets[0].len()), largest[1].max(model.rankings[0].len())];
        }
        stop(program, Signal::TERM);
    }
    assert!(largest.iter().all(|&len| len > 200), "{largest:?}");
}

#[test]
fn what_is_drawn_at_random_is_distinct_unless_repeats_are_asked_for() {
    let server = TestServer::start();
    let mut client = server.connect();
    for len in [5, 2000] {
        client.run("FLUSHALL");
        fill(&mut client, "", 0..len);
        let all = sorted(client.run("SMEMBERS s"));
        client.run(&format!("HSET h{}", all.iter().map(|name| format!(" {name} v")).collect::<String>()));
        for (command, wanted) in ["SRANDMEMBER s", "ZRANDMEMBER z", "HRANDFIELD h"]
            .map(|it| [1, 3, 100, 1500, 3000].map(|n| (it, n)))
            .concat()
        {
            let drawn = sorted(client.run(&format!("{command} {wanted}")));
            assert_eq!(
                (drawn.len(), BTreeSet::from_iter(&drawn).len()),
                (wanted.min(len), wanted.min(len)),
                "{command}"
            );
            let repeating = texts(client.run(&format!("{command} -{wanted}")));
            assert_eq!(repeating.len(), wanted, "{command}");
            assert!(drawn.iter().chain(&repeating).all(|name| all.binary_search(name).is_ok()), "{command}");
        }
        let mut popped = vec![client.run("SPOP s").text()];
        [0, 1, 2, 50, 1000, 5000]
            .iter()
            .for_each(|wanted| popped.extend(texts(client.run(&format!("SPOP s {wanted}")))));
        popped.sort();
        assert_eq!((popped, client.run("EXISTS s")), (all, count(0)));
    }
}

#[test]
fn a_full_cache_refuses_growth_whole_and_takes_the_rest() {
    let server = TestServer::with(|config| (config.memory_limit, config.when_full) = (16 << 20, WhenFull::Refuse));
    let mut client = server.connect();
    fill(&mut client, "", 0..20_000);
    client.run("SET target kept");
    for size in [100_000, 3000] {
        let value = "v".repeat(size);
        (0..).find(|number| client.run(&format!("SET {size}:{number} {value}")) != Resp::ok());
    }
    let long = "x".repeat(300_000);
    let stores =
        ["SUNIONSTORE target s", "SDIFFSTORE target s none", "ZINTERSTORE target 2 z s", "ZRANGESTORE target z 0 -1"];
    let adds = [format!("SADD s new {long}"), format!("ZADD z 9 {:020} 1 {long}", 0), format!("SADD other {long}")];
    stores
        .into_iter()
        .chain(adds.iter().map(String::as_str))
        .for_each(|command| assert_refused(client.run(command), "OOM"));
    let first = format!("{:020}", 0);
    for (command, expected) in [
        ("GET target".into(), Resp::bulk("kept")),
        ("EXISTS other".into(), count(0)),
        (format!("SMISMEMBER s new {first}"), Resp::Array(vec![count(0), count(1)])),
        (format!("SADD s {first}"), count(0)),
        (format!("ZADD z CH 0 {first}"), count(0)),
        (format!("ZADD z CH 9000.5 {first}"), count(1)),
        (format!("ZINCRBY z -9000.5 {first}"), Resp::bulk("0")),
        (format!("ZADD z CH 77 {first} 78 {:020}", 1), count(2)),
        ("SINTERSTORE s s s".into(), count(20_000)),
        ("ZRANGESTORE z z 1 -1".into(), count(19_999)),
        ("ZREMRANGEBYRANK z 1 -1".into(), count(19_998)),
        ("SINTERSTORE target s none".into(), count(0)),
    ] {
        assert_eq!(client.run(&command), expected, "{command}");
    }
}

#[test]
fn the_value_limit_and_the_reply_budget_lose_nothing() {
    let server = TestServer::with(|config| (config.memory_limit, config.connection_memory) = (16 << 20, Some(3 << 20)));
    let mut client = server.connect();
    let large = |number: usize| format!("{number}{}", "x".repeat(1_000_000));
    for number in 0..4 {
        // A member that is named twice weighs once.
        assert_eq!(client.run(&format!("SADD s {0} {0}", large(number))), count(1));
        assert_eq!(client.run(&format!("ZADD z 1 {0} 2 {0}", large(number))), count(1));
    }
    client.run(&format!("SADD other {}", large(9)));
    for command in ["SADD s small", "ZADD z 1 small 2", "ZINCRBY z 1", "SMOVE other s"] {
        assert_refused(client.run(&format!("{command} {}", large(9))), "ERR collection exceeds");
    }
    for command in ["SUNIONSTORE s s other", "ZUNIONSTORE z 2 z other"] {
        assert_refused(client.run(command), "ERR collection exceeds");
    }
    for command in ["SPOP s 4", "ZPOPMAX z 4", "ZMPOP 1 z MIN COUNT 9", "SRANDMEMBER s -9223372036854775807"] {
        assert_refused(client.run(command), "ERR reply exceeds");
    }
    assert_eq!(["SCARD s", "ZCARD z", "SCARD other"].map(|command| client.run(command)), [4, 4, 1].map(count));
}

#[test]
fn a_drawing_that_cannot_fit_is_refused_before_its_reply_is_built() {
    let program = Program::start(&mut ostia(&[]));
    let (mut client, long) = (program.connect(), "x".repeat(100_000));
    for words in [["SADD", "s", &long, "short"], ["ZADD", "z", "1", &long], ["HSET", "h", "f", &long]] {
        client.call(&words);
    }
    let before = program.memory_bytes("VmHWM");
    for command in ["SRANDMEMBER s -2000000", "ZRANDMEMBER z -1000000", "HRANDFIELD h -1000000 WITHVALUES"] {
        assert_refused(client.run(command), "ERR reply exceeds");
    }
    assert!(program.memory_bytes("VmHWM") < before + (16 << 20));
    assert_eq!(client.run("HRANDFIELD h -20000").into_array().len(), 20_000);
}

#[test]
fn sort_sees_its_weights_at_one_instant_and_stores_for_a_blocked_client() {
    let server = TestServer::start();
    let [mut sorter, mut writer, mut waiter] = [(); 3].map(|()| server.connect());
    let weights = |value: usize| (0..20).map(|number| format!(" w{number} {value}")).collect::<String>();
    (0..20).for_each(|number| _ = sorter.run(&format!("SADD ids {number}")));
    writer.run(&format!("MSET{}", weights(0)));
    std::thread::scope(|threads| {
        threads.spawn(|| (1..500).for_each(|value| _ = writer.run(&format!("MSET{}", weights(value)))));
        for _ in 0..300 {
            let seen = texts(sorter.run("SORT_RO ids BY w* GET w*"));
            assert_eq!(seen, [seen[0].as_str(); 20]);
        }
    });
    waiter.send("BLPOP sorted 0\r\n");
    crate::clients::await_blocked(&server, 1);
    assert_eq!(sorter.run("SORT ids DESC LIMIT 1 2 STORE sorted"), count(2));
    assert_eq!(
        [waiter.resp(), sorter.run("LRANGE sorted 0 -1")],
        [Resp::bulks(&["sorted", "18"]), Resp::bulks(&["17"])]
    );
}

#[test]
fn a_pipeline_over_large_collections_sees_each_of_its_own_changes() {
    let server = TestServer::start();
    let (mut client, mut rng) = (server.connect(), Rng::with_seed(1));
    let fields: String = (0..500).map(|number| format!(" {number:020} v")).collect();
    for key in 0..3 {
        fill(&mut client, &key.to_string(), 0..500);
        client.run(&format!("HSET h{key}{fields}"));
    }
    let mut present = [[[true; 500]; 3]; 3];
    for _ in 0..40 {
        let (mut requests, mut expected) = (Vec::new(), String::new());
        for _ in 0..rng.usize(1..150) {
            let (kind, key, number, action) = (rng.usize(..3), rng.usize(..3), rng.usize(..500), rng.usize(..3));
            let templates = [
                ["SISMEMBER s# @", "SADD s# @", "SREM s# @"],
                ["ZADD z# XX CH 0.5 @", "ZADD z# 7 @", "ZREM z# @"],
                ["HEXISTS h# @", "HSET h# @ v", "HDEL h# @"],
            ];
            let line = templates[kind][action].replace("0.5", &rng.f64().to_string());
            let line = line.replace('#', &key.to_string()).replace('@', &format!("{number:020}"));
            requests.extend(resp_command(&line.split(' ').collect::<Vec<_>>()));
            let is_present = &mut present[kind][key][number];
            expected += if *is_present != (action == 1) { ":1\r\n" } else { ":0\r\n" };
            *is_present = [*is_present, true, false][action];
        }
        client.send(requests).expect(expected);
    }
}

#[test]
fn they_are_evicted_within_the_limit_and_their_memory_comes_back() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let mut client = server.connect();
    for number in 0..200 {
        fill(&mut client, &number.to_string(), 0..[10, 3000][number % 2]);
        assert!(client.info("used_memory") <= 8 << 20);
    }
    assert!(client.info("evicted_keys") > 0);
    for number in 0..200 {
        let Resp::Int(len) = client.run(&format!("ZCOUNT z{number} -inf +inf")) else { panic!("no count") };
        assert!([0, [10, 3000][number % 2]].contains(&len), "z{number} has {len}");
        client.run(&format!("DEL s{number} z{number}"));
    }
    eventually(|| server.stat("bytes") == 0);
}

#[test]
fn only_a_change_breaks_a_watch() {
    let server = TestServer::start();
    let (mut watcher, mut writer) = (server.connect(), server.connect());
    let idle = [
        "SADD s a",
        "SREM s x",
        "SPOP s 0",
        "SMOVE s s a",
        "ZADD z 1 a 2 b",
        "ZADD z GT 0 a",
        "ZREMRANGEBYSCORE z 5 6",
    ];
    let changing = ["SADD s c", "SPOP s", "SUNIONSTORE s s", "ZINCRBY z 0.5 a", "ZPOPMIN z", "ZRANGESTORE z none 0 1"];
    for command in idle.into_iter().chain(changing) {
        writer.transaction(&["DEL s z", "SADD s a b", "ZADD z 1 a 2 b"]);
        watcher.run("WATCH s z");
        writer.run(command);
        assert_eq!(watcher.transaction(&[]) == Resp::Nil, changing.contains(&command), "{command}");
    }
}

#[test]
fn the_other_protocols_treat_them_as_they_do_a_hash_or_a_list() {
    let server = TestServer::start();
    let (mut redis, mut text) = (server.connect(), server.connect());
    let requests = [
        ("HSET k f v", "get k"),
        ("HSET k f v", "mg k v"),
        ("HSET k f v", "incr k 1"),
        ("HSET k f v", "append k 0 0 1\r\nx"),
        ("HSET k f v", "add k 0 0 1\r\nx"),
        ("HSET k f v", "set k 0 0 1\r\nx"),
        ("HSET k f v", "touch k 100"),
        ("HSET k f v", "delete k"),
        ("HSET k f v", "alist_push k 1\r\nx"),
        ("RPUSH k a", "map_set k f 0 0 1\r\nx"),
        ("RPUSH k a", "mapcount_countup k 0 1\r\na"),
    ];
    for (model, request) in requests {
        let [expected, set, sorted] = [model, "SADD k a", "ZADD k 1 a"].map(|create| {
            redis.transaction(&["DEL k", create]);
            let kind = redis.run("TYPE k");
            (text.ask(request), redis.run("TYPE k") == kind)
        });
        assert_eq!([&set, &sorted], [&expected; 2], "{request}");
    }
}

#[test]
fn members_that_move_between_sets_on_several_loops_are_always_in_one() {
    let server = TestServer::start();
    fill(&mut server.connect(), "0", 0..300);
    thread::scope(|scope| {
        for seed in 0..4 {
            let (mut client, mut rng) = (server.connect(), Rng::with_seed(seed));
            scope.spawn(move || {
                for _ in 0..300 {
                    client.run(&format!("SMOVE s{} s{} {:020}", rng.u8(..3), rng.u8(..3), rng.usize(..300)));
                    assert_eq!(client.run(&format!("SUNIONSTORE all{seed} s2 s1 s0")), count(300));
                }
            });
        }
    });
}

/// The fixture must never be written again.
#[test]
fn a_file_of_format_2_loads_whole() {
    let (_folder, file) = place();
    std::fs::write(&file, include_bytes!("../fixtures/format-2.ostia")).unwrap();
    let program = start(&file, &[]);
    assert!(program.start_up.contains("loaded 8 items"), "{}", program.start_up);
    let mut client = program.connect();
    let long = "x".repeat(300);
    assert_eq!(sorted(client.run("SMEMBERS set")), ["", "a", &long]);
    assert_eq!(client.run("EXPIRETIME set"), Resp::Int(4_102_444_800));
    let ranked = ["low", "-inf", "a", "0.1", "b", "0.1", &long, "7", "high", "1e+300"];
    assert_eq!(texts(client.run("ZRANGE sorted 0 -1 WITHSCORES")), ranked);
    let page = client.run("ZSCAN sorted 0 MATCH ? NOSCORES").into_array();
    assert_eq!(page, [Resp::bulk("0"), Resp::bulks(&["a", "b"])]);
    assert_eq!(client.run("GET string"), Resp::bulk("v"));
    assert_eq!(texts(client.run("LRANGE list 0 -1")), ["a", "b"]);
    assert_eq!(["HGET map f", "HGET counters hits"].map(|command| client.run(command).text()), ["v", "1"]);
    client.run("SELECT 15");
    let numbers: Vec<_> = (0..200).map(|number| format!("{number:03}")).collect();
    assert_eq!(sorted(client.run("SMEMBERS large-set")), numbers);
    assert_eq!(texts(client.run("ZRANGE large-sorted 0 -1 REV")), numbers);
}

#[test]
fn a_union_asks_the_budget_for_its_working_memory() {
    let server = TestServer::with(|config| config.connection_memory = Some(12 << 20));
    let mut client = server.connect();
    for key in ["a", "b"] {
        let members = (0..80_000).map(|number| format!("{key}{number}"));
        client.call(&["SADD".to_owned(), key.to_owned()].into_iter().chain(members).collect::<Vec<_>>());
    }
    for request in ["SUNION a b", "SUNIONSTORE c a b", "ZUNION 2 a b", "ZUNIONSTORE c 2 a b"] {
        crate::resp::assert_refused(client.run(request), "ERR reply exceeds the memory budget");
    }
    assert_eq!(client.run("EXISTS c"), Resp::Int(0));
    assert_eq!(client.run("SUNIONSTORE c a a a a"), Resp::Int(80_000));
    assert_eq!(client.run("SDIFFSTORE c a b a"), Resp::Int(0));
}

#[test]
fn many_members_in_one_request_give_what_they_give_one_by_one() {
    let server = TestServer::start();
    let (mut client, mut random) = (server.connect(), Rng::with_seed(1));
    // (command, whether a name has a score, whether it has a value, how to read the result)
    let kinds = [
        ("SADD", false, false, "SORT # ALPHA"),
        ("ZADD", true, false, "ZRANGE # 0 -1 WITHSCORES"),
        ("HSET", false, true, "HGETALL #"),
        ("LPUSH", false, false, "LRANGE # 0 -1"),
        ("RPUSH", false, false, "SORT # DESC ALPHA LIMIT 5 20"),
    ];
    for (command, has_score, has_value, read) in kinds {
        for (len, has_repeats) in [(40, false), (40, true), (300, false), (300, true)] {
            let mut words = |number: usize| {
                let name = if has_repeats { random.usize(..len) } else { number };
                let [score, value] = [has_score, has_value].map(|has| has.then(|| random.i8(..).to_string()));
                let name = format!("{name}{}", "x".repeat(if name % 37 == 36 { 500 } else { 0 }));
                [score, Some(name), value].into_iter().flatten().collect::<Vec<_>>().join(" ")
            };
            let all: Vec<_> = (0..len).map(&mut words).collect();
            client.run("DEL bulk single");
            let reply = client.run(&format!("{command} bulk {}", all.join(" ")));
            let replies: Vec<_> = all.iter().map(|one| client.run(&format!("{command} single {one}"))).collect();
            let added =
                if command.ends_with("PUSH") { len } else { replies.iter().filter(|it| **it == count(1)).count() };
            let [bulk, single] = ["bulk", "single"].map(|key| client.run(&read.replace('#', key)));
            assert_eq!((reply, bulk), (count(added), single), "{command} of {len}, with repeats: {has_repeats}");
        }
    }
}
