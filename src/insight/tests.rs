use super::estimate::Estimator;
use super::latency::Spike;
use super::*;

const SHAPE: Shape = Shape { bytes: 100, deadline_ms: u64::MAX };

fn hash(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..)
}

fn name(number: u64, key: &[u8]) -> SampledName<'_> {
    SampledName { hash: hash(number), database: 0, key }
}

/// Rank r of a million comes with a probability of about 1/r.
fn zipf(random: &mut fastrand::Rng) -> u64 {
    1e6_f64.powf(random.f64()) as u64
}

#[test]
fn the_hottest_keys_of_all_loops_are_found_with_their_rates() {
    let insight = Insight::new(2, 0);
    let mut samplers = [Sampler::new(&insight, 0), Sampler::new(&insight, 1)];
    let mut random = fastrand::Rng::with_seed(1);
    for request in 0..2_000_000 {
        let (sampler, rank, now_ms) = (&mut samplers[request as usize % 2], zipf(&mut random), request / 1000);
        if request % 100_000 < 2 {
            sampler.tick();
        }
        if sampler.wants() {
            let (weight, bytes) = (sampler.draw(), if rank == 50 { 100_000 } else { 10 });
            sampler.add_key(name(rank, rank.to_string().as_bytes()), weight, bytes, now_ms);
        }
    }
    let hottest = insight.hot_keys(RankBy::Requests, 2000);
    let keys: Vec<_> = hottest.iter().take(5).map(|hot| String::from_utf8_lossy(&hot.key)).collect();
    assert_eq!(keys, ["1", "2", "3", "4", "5"]);
    let true_rate = 1e6 * 2_f64.ln() / 1e6_f64.ln();
    assert!((hottest[0].per_second / true_rate - 1.0).abs() < 0.1, "{hottest:?}");
    assert_eq!(insight.hot_keys(RankBy::Bytes, 2000)[0].key, b"50");
}

#[test]
fn a_key_that_has_gone_quiet_fades() {
    let insight = Insight::new(1, 0);
    let sampler = Sampler::new(&insight, 0);
    sampler.add_key(name(1, b"old"), 1000, 1, 0);
    sampler.add_key(name(2, &[b'n'; 1000]), 100, 1, 60_000);
    let keys: Vec<_> = insight.hot_keys(RankBy::Requests, 60_000).into_iter().map(|hot| hot.key).collect();
    assert_eq!(keys, [&[b'n'; 250][..], b"old"]);
    assert_eq!(insight.hot_keys(RankBy::Requests, 10_000_000), []);
}

/// A key is written and then read, but the real cache has lost it. Would a larger one have had it?
#[test]
fn only_a_key_that_still_exists_counts_for_a_larger_cache() {
    type Meanwhile = fn(&mut Estimator, u64);
    let cases: [(&str, u64, Meanwhile, bool); 4] = [
        ("evicted", u64::MAX, |_, _| {}, true),
        ("expired", 5, |_, _| {}, false),
        ("deleted", u64::MAX, |estimator, id| estimator.record(id, Observation::Delete, 0), false),
        ("flushed", u64::MAX, |estimator, _| estimator.forget(|_| true), false),
    ];
    for (fate, deadline_ms, meanwhile, helps) in cases {
        let mut estimator = Estimator::default();
        estimator.set_limit(100 * u64::from(SHAPE.bytes));
        (0..300)
            .for_each(|number| estimator.record(hash(number), Observation::Write(Shape { deadline_ms, ..SHAPE }), 0));
        (0..100).for_each(|number| meanwhile(&mut estimator, hash(number)));
        (0..100).for_each(|number| estimator.record(hash(number), Observation::Miss, 10));
        estimator.count_reads(0, 100);
        let Estimate { half, actual, double, quadruple } = estimator.estimate().unwrap();
        assert_eq!((half, actual), (0.0, 0.0), "{fate}");
        // Twice the memory holds two thirds of the keys, and more of the newer than of these.
        let is_right = if helps { double < 0.67 && quadruple > 0.98 } else { (double, quadruple) == (0.0, 0.0) };
        assert!(is_right, "{fate}: {double} {quadruple}");
    }
}

#[test]
fn the_models_hold_as_much_more_as_compression_lets_the_cache() {
    let estimate = |items: u64, gain: f64| {
        let (mut estimator, mut random) = (Estimator::default(), fastrand::Rng::with_seed(1));
        estimator.set_limit(items * u64::from(SHAPE.bytes));
        estimator.set_compression_gain(gain);
        for _ in 0..20_000 {
            estimator.record(hash(random.u64(..1000)), Observation::Hit(SHAPE), 0);
        }
        estimator.count_reads(1, 1);
        estimator.estimate().unwrap()
    };
    assert_eq!(estimate(100, 2.0), estimate(300, 0.0));
    assert!(estimate(100, 2.0).quadruple > estimate(100, 0.0).quadruple + 0.2);
}

#[test]
fn the_sample_shrinks_as_keys_multiply_and_not_as_they_churn() {
    for (deletes, expected_shifts) in [(false, 6..=8), (true, 0..=0)] {
        let mut estimator = Estimator::default();
        estimator.set_limit(1 << 30);
        for number in 0..400_000 {
            estimator.record(hash(number), Observation::Write(SHAPE), number);
            if deletes {
                estimator.record(hash(number), Observation::Delete, number);
            }
            estimator.upkeep(number);
        }
        assert!(expected_shifts.contains(&estimator.shift()), "deletes {deletes}: {}", estimator.shift());
    }
}

fn named(counts: Vec<NamedCount>) -> Vec<(String, u64)> {
    counts.into_iter().map(|count| (count.name, count.count)).collect()
}

#[test]
fn an_error_is_counted_by_its_first_word_if_that_is_plain() {
    let cases = [
        ("WRONGTYPE Operation against a key", "WRONGTYPE"),
        ("-OOM no room\r\n", "OOM"),
        ("ERROR\r\n", "ERROR"),
        ("CLIENT_ERROR bad data chunk", "CLIENT_ERROR"),
        ("a\"}:b,c d", "ERR"),
        (&"X".repeat(33), "ERR"),
        ("", "ERR"),
    ];
    for (line, kind) in cases {
        let insight = Insight::new(2, 0);
        (0..2).for_each(|number| Sampler::new(&insight, number).count_error(ProtocolName::Resp, line.as_bytes()));
        assert_eq!(named(insight.errors()), [(kind.into(), 2)], "{line:?}");
    }
}

#[test]
fn an_unsupported_command_is_named_only_if_it_looks_like_one() {
    let cases: [(&[&[u8]], &str); _] = [
        (&[b"ZADD"], "zadd"),
        (&[b"JSON.SET"], "json.set"),
        (&[b"CLIENT", b"no-touch"], "client|no-touch"),
        (&[b"hunter2"], OTHER),
        (&[b"a\r\nEND"], OTHER),
        (&[b"config", b"\xff"], OTHER),
        (&[&[b'a'; 49]], OTHER),
        (&[&[b'a'; 24], &[b'a'; 24]], OTHER),
        (&[b""], OTHER),
        (&[], OTHER),
    ];
    for (words, name) in cases {
        let insight = Insight::new(1, 0);
        Sampler::new(&insight, 0).count_unsupported(ProtocolName::Resp, words);
        assert_eq!(named(insight.unsupported()), [(name.into(), 1)], "{words:?}");
    }
}

#[test]
fn names_stop_growing_and_nothing_goes_uncounted() {
    let insight = Insight::new(2, 0);
    let samplers = [Sampler::new(&insight, 0), Sampler::new(&insight, 1)];
    (0..1000).for_each(|n| samplers[n % 2].count_error(ProtocolName::Resp, format!("E{}", n % 499).as_bytes()));
    let errors = insight.errors();
    assert_eq!((errors.len(), errors.iter().map(|error| error.count).sum()), (129, 1000_u64));
    insight.reset(0);
    samplers[0].count_error(ProtocolName::Resp, b"OOM");
    assert_eq!(named(insight.errors()), [("OOM".into(), 1)]);
}

#[test]
fn latency_keeps_the_longest_spike_of_each_recent_second() {
    let latency = Latency::default();
    for (us, unix_secs) in [(99_999, 1), (500_000, 2), (100_000, 2), (100_000, 3)] {
        latency.observe(Delay::Command, us, || unix_secs);
    }
    let spikes = latency.history(Delay::Command).unwrap().spikes;
    assert_eq!(spikes, [Spike { unix_secs: 2, ms: 500 }, Spike { unix_secs: 3, ms: 100 }]);
    (4..400).for_each(|unix_secs| latency.observe(Delay::Command, 100_000, || unix_secs));
    let history = latency.history(Delay::Command).unwrap();
    assert_eq!((history.spikes.len(), history.longest_ms), (160, 500));
    assert!(latency.forget(Delay::Command) && !latency.forget(Delay::Command));
    latency.set_threshold_ms(0);
    latency.observe(Delay::Command, u64::MAX, || 0);
    assert_eq!(latency.history(Delay::Command), None);
}

#[test]
fn command_times_fall_in_buckets_that_double() {
    let insight = Insight::new(1, 0);
    for ns in [0, 1000, 1001, 7000, 60_000_000_000] {
        Sampler::new(&insight, 0).add_command_time(5, std::time::Duration::from_nanos(ns), 1);
    }
    assert_eq!(insight.command_times(5).cumulative().collect::<Vec<_>>(), [(1, 2), (2, 3), (8, 4), (1 << 24, 5)]);
    assert_eq!(insight.command_times(6).count(), 0);
}
