use super::estimate::Estimator;
use super::*;

const SHAPE: Shape = Shape { bytes: 100, deadline_ms: u64::MAX };

fn hash(number: u64) -> u64 {
    fastrand::Rng::with_seed(number).u64(..)
}

fn name(number: u64, key: &[u8]) -> Name<'_> {
    Name { hash: hash(number), database: 0, key }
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
    let hottest = insight.hot_keys(Measure::Requests, 2000);
    let keys: Vec<_> = hottest.iter().take(5).map(|hot| String::from_utf8_lossy(&hot.key)).collect();
    assert_eq!(keys, ["1", "2", "3", "4", "5"]);
    let true_rate = 1e6 * 2_f64.ln() / 1e6_f64.ln();
    assert!((hottest[0].per_second / true_rate - 1.0).abs() < 0.1, "{hottest:?}");
    assert_eq!(insight.hot_keys(Measure::Bytes, 2000)[0].key, b"50");
}

#[test]
fn a_key_that_has_gone_quiet_fades() {
    let insight = Insight::new(1, 0);
    let sampler = Sampler::new(&insight, 0);
    sampler.add_key(name(1, b"old"), 1000, 1, 0);
    sampler.add_key(name(2, &[b'n'; 1000]), 100, 1, 60_000);
    let keys: Vec<_> = insight.hot_keys(Measure::Requests, 60_000).into_iter().map(|hot| hot.key).collect();
    assert_eq!(keys, [&[b'n'; 250][..], b"old"]);
    assert_eq!(insight.hot_keys(Measure::Requests, 10_000_000), []);
}

/// A key is written and then read, but the real cache has lost it. Would a larger one have had it?
#[test]
fn only_a_key_that_still_exists_counts_for_a_larger_cache() {
    type Meanwhile = fn(&mut Estimator, u64);
    let cases: [(&str, u64, Meanwhile, bool); 4] = [
        ("evicted", u64::MAX, |_, _| {}, true),
        ("expired", 5, |_, _| {}, false),
        ("deleted", u64::MAX, |estimator, id| estimator.record(id, Event::Delete, 0), false),
        ("flushed", u64::MAX, |estimator, _| estimator.forget(|_| true), false),
    ];
    for (fate, deadline_ms, meanwhile, helps) in cases {
        let mut estimator = Estimator::default();
        estimator.set_limit(100 * u64::from(SHAPE.bytes));
        (0..300).for_each(|number| estimator.record(hash(number), Event::Write(Shape { deadline_ms, ..SHAPE }), 0));
        (0..100).for_each(|number| meanwhile(&mut estimator, hash(number)));
        (0..100).for_each(|number| estimator.record(hash(number), Event::Miss, 10));
        estimator.count_reads(0, 100);
        let Estimate { half, actual, double, quadruple } = estimator.estimate().unwrap();
        assert_eq!((half, actual, double), (0.0, 0.0, 0.0), "{fate}");
        assert!(if helps { quadruple > 0.98 } else { quadruple == 0.0 }, "{fate}: {quadruple}");
    }
}

#[test]
fn the_sample_shrinks_as_keys_multiply_and_not_as_they_churn() {
    for (deletes, expected_shifts) in [(false, 6..=8), (true, 0..=0)] {
        let mut estimator = Estimator::default();
        estimator.set_limit(1 << 30);
        for number in 0..400_000 {
            estimator.record(hash(number), Event::Write(SHAPE), number);
            if deletes {
                estimator.record(hash(number), Event::Delete, number);
            }
            estimator.upkeep(number);
        }
        assert!(expected_shifts.contains(&estimator.shift()), "deletes {deletes}: {}", estimator.shift());
    }
}
