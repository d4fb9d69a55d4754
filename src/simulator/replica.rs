//! A replica of the simulated server, over a link that is slow and that breaks.
//!
//! Now and then it notes what the primary holds and at which position, and compares itself with that on getting there.

use fastrand::Rng;

use super::scenario::{ROOMY_LIMIT, START_MS};
use super::scheduler;
use crate::clock::{Clock, Now};
use crate::config::Config;
use crate::instance::Instance;
use crate::primary::Address;
use crate::replication::{self, Applier, Sender, StoreContents, measure};
use crate::store::Options;

struct SlowLink<'a> {
    sender: Option<Sender<'a>>,
    applier: Applier<'a>,
    /// Sent, and not yet applied.
    in_flight: Vec<u8>,
}

/// Follows `primary` for as long as it `is_busy`, and until it has caught up. Returns how often the two were compared.
pub fn follow(primary: &Instance, mut rng: Rng, is_busy: impl Fn() -> bool) -> usize {
    let config = Config { loops: 1, memory_limit: ROOMY_LIMIT, ..Config::default() };
    let options = Options { seed: rng.u64(..), ..config.store_options() };
    let replica = Instance::with(config, &options, Clock::manual(Now::at(START_MS)));
    replication::demote(&replica);
    primary.replication.add_replica(Address { host: "replica".into(), port: 1 }, START_MS);
    (0..rng.u32(..60)).for_each(|_| scheduler::rest());

    let (mut link, mut expected, mut comparisons) = (None, None::<StoreContents>, 0);
    loop {
        scheduler::rest();
        let is_ending = !is_busy();
        if !is_ending && rng.u32(..40) == 0 {
            (link, expected) = (None, None);
            if rng.bool() {
                replica.store.feed().close();
            }
        }
        let SlowLink { sender, applier, in_flight } = link.get_or_insert_with(|| SlowLink {
            sender: None,
            applier: Applier::new(&replica),
            in_flight: Vec::new(),
        });
        if sender.is_none() {
            *sender = Sender::begin(primary, replica.store.feed().end(), in_flight).expect("memory takes any write");
        }
        if expected.is_none() && applier.offset().is_some() && (is_ending || rng.u32(..25) == 0) {
            expected = Some(scheduler::striding(true, || StoreContents::of(&primary.store)));
        }
        if sender.as_mut().is_some_and(|sender| sender.step(in_flight).is_err()) {
            (link, expected) = (None, None);
            continue;
        }
        let (mut applied, allowed) = (0, if is_ending || rng.bool() { usize::MAX } else { rng.usize(..2000) });
        loop {
            if let Some(wanted) = expected.take_if(|wanted| applier.offset() == Some(wanted.position.offset)) {
                let actual = scheduler::unscheduled(|| StoreContents::of(&replica.store));
                wanted.difference(&actual).inspect(|difference| panic!("the replica differs: {difference}"));
                comparisons += 1;
                if is_ending {
                    return comparisons;
                }
            }
            let Some((_, len)) = measure(&in_flight[applied..]).filter(|_| applied < allowed) else { break };
            applied +=
                scheduler::unscheduled(|| applier.apply(&in_flight[applied..][..len])).expect("the stream is sound");
        }
        in_flight.drain(..applied);
    }
}
