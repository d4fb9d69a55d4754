//! The order in which servers take their turns.

use anyhow::Result;

/// Adds a round to each of `results`, by calling `turn` with its index. Each round starts one server further on, so
/// that none is always first. A server that has failed gets no more turns.
pub fn interleave<T>(round: usize, results: &mut [Result<Vec<T>>], mut turn: impl FnMut(usize) -> Result<T>) {
    for place in 0..results.len() {
        let index = (round + place) % results.len();
        if let Ok(readings) = &mut results[index] {
            match turn(index) {
                Ok(reading) => readings.push(reading),
                Err(error) => results[index] = Err(error),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_rotates_and_a_failure_ends_a_servers_turns() {
        let (mut results, mut order) = ([(); 3].map(|()| Ok(Vec::new())), Vec::new());
        for round in 0..3 {
            interleave(round, &mut results, |index| {
                order.push(index);
                anyhow::ensure!((round, index) != (1, 1));
                Ok(round)
            });
        }
        assert_eq!(order, [0, 1, 2, 1, 2, 0, 2, 0]);
        assert_eq!(results.map(Result::ok), [Some(vec![0, 1, 2]), None, Some(vec![0, 1, 2])]);
    }
}
