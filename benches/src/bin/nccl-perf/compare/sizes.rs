//! The sizes of a suite: fixed steps, or with a seed others between them.

use nccl::Op;

use crate::args::Compare;
use crate::case::{Case, Collective};

/// The steps from `least` to `most` by `factor`. With `random`, each step but the first gives way to
/// a number between it and the one before, and every second of those is to be made odd.
pub fn steps(
    least: usize,
    most: usize,
    factor: usize,
    mut random: Option<fastrand::Rng>,
) -> Vec<(usize, bool)> {
    let steps = std::iter::successors(Some(least), |step| Some(step * factor))
        .take_while(|&step| step < most)
        .chain([most]);
    let mut below = None;
    let draw = |(index, step): (usize, usize)| match (&mut random, below.replace(step)) {
        (Some(random), Some(below)) => (random.usize(below + 1..=step), index % 2 == 1),
        _ => (step, false),
    };
    steps.enumerate().map(draw).collect()
}

/// The odd number that is `number` or just below it.
pub fn odd(number: usize) -> usize {
    number.saturating_sub(1) | 1
}

impl Compare {
    /// Another stream of numbers for each `purpose`, if there is a seed.
    pub fn random(&self, purpose: usize) -> Option<fastrand::Rng> {
        let seed = |seed| (seed as u64).rotate_left(16) ^ purpose as u64;
        self.seed.map(seed).map(fastrand::Rng::with_seed)
    }

    /// The chosen cases of `collectives`, from `least` to `most` bytes unless the user narrows that.
    pub fn sized_cases(
        &self,
        collectives: &[Collective],
        ranks: usize,
        [least, most]: [usize; 2],
        factor: usize,
    ) -> Vec<Case> {
        let (least, most) = (least.max(self.min_bytes), most.min(self.max_bytes));
        let mut cases = Vec::new();
        for &collective in collectives.iter().filter(|_| least <= most) {
            for (bytes, is_odd) in steps(least, most, factor, self.random(collective as usize)) {
                let mut case = Case::new(collective, self.dtype, Op::Sum, ranks, bytes);
                case.count = if is_odd { odd(case.count) } else { case.count };
                cases.push(case);
            }
        }
        cases.dedup();
        cases.retain(|case| self.wants(&case.to_string()));
        cases
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_draws_one_size_in_each_step() {
        let usual = steps(1, 100, 4, None);
        assert_eq!(usual, [1, 4, 16, 64, 100].map(|step| (step, false)));
        for seed in 0..100 {
            let drawn = steps(1, 100, 4, Some(fastrand::Rng::with_seed(seed)));
            assert!(matches!(
                drawn[..],
                [
                    (1, false),
                    (2..=4, true),
                    (5..=16, false),
                    (17..=64, true),
                    (65..=100, false)
                ]
            ));
        }
        assert_eq!([1, 2, 3, 64].map(odd), [1, 1, 3, 63]);
    }
}
