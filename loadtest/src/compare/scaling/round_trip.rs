//! Times a cache line's round trip between two processors.
//!
//! It sets the price of every line that loops share, and under a hypervisor it changes by several
//! times as the host moves the processors about.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::compare::results::median;
use crate::sys::process::{join, pin};

const TRIPS_PER_SAMPLE: u32 = 100;
const SAMPLING_TIME: Duration = Duration::from_millis(10);
const FINISHED: u64 = u64::MAX;

/// A counter alone in its pair of lines. One thread makes it odd, and the other even.
#[repr(align(128))]
struct Line(AtomicU64);

/// The median of many short samples, so that those in which a thread was not running do not count.
pub fn nanoseconds(cpus: [usize; 2]) -> Result<f64> {
    let Line(line) = &Line(AtomicU64::new(0));
    thread::scope(|scope| {
        let on = |cpu, work: fn(&AtomicU64) -> Option<f64>| {
            scope.spawn(move || {
                let result = pin(&[cpu]).map(|()| work(line));
                line.store(FINISHED, Release);
                result
            })
        };
        let threads = [on(cpus[0], sample), on(cpus[1], echo)];
        let [sampled, echoed] = threads.map(join);
        echoed?;
        Ok(sampled?.unwrap_or(f64::NAN))
    })
}

// Neither loop pauses the processor, as one pause can take as long as the trip.

fn sample(line: &AtomicU64) -> Option<f64> {
    let trip = || {
        // A plain store could overwrite the `FINISHED` of an echo that failed to start.
        let count = line.load(Acquire);
        let sent = count.checked_add(1)?;
        line.compare_exchange(count, sent, Release, Acquire).ok()?;
        while line.load(Acquire) == sent {}
        Some(())
    };
    trip()?;
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.is_empty() || start.elapsed() < SAMPLING_TIME {
        let sample_start = Instant::now();
        (0..TRIPS_PER_SAMPLE).try_for_each(|_| trip())?;
        samples.push(sample_start.elapsed().as_nanos() as f64 / f64::from(TRIPS_PER_SAMPLE));
    }
    median(samples.into_iter())
}

fn echo(line: &AtomicU64) -> Option<f64> {
    loop {
        match line.load(Acquire) {
            FINISHED => return None,
            count if count % 2 == 1 => line.store(count + 1, Release),
            _ => {}
        }
    }
}
