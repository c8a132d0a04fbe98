//! Guessing the next call from the earlier ones.

use std::collections::VecDeque;

/// Loops of up to half as many calls are learnt.
const REMEMBERED: usize = 4096;

/// Expects the call that came `lag` calls ago. It depends on nothing but the calls.
pub(super) struct Forecast {
    /// The newest is first.
    history: VecDeque<u64>,
    lag: usize,
}

impl Default for Forecast {
    fn default() -> Self {
        Self {
            history: VecDeque::with_capacity(REMEMBERED),
            lag: 1,
        }
    }
}

impl Forecast {
    /// Takes in a call, and says whether it was foreseen.
    pub fn observe(&mut self, call: u64) -> bool {
        let is_foreseen = self.history.get(self.lag - 1) == Some(&call);
        self.history.truncate(REMEMBERED - 1);
        self.history.push_front(call);
        if !is_foreseen {
            self.lag = self.best_lag();
        }
        is_foreseen
    }

    /// The shortest of the lags at which the most recent calls repeat for longest.
    fn best_lag(&self) -> usize {
        let (newest, mut best) = (self.history[0], (0, 1));
        for (lag, &call) in self.history.iter().enumerate().skip(1) {
            if call == newest && self.history.len() - lag > best.0 {
                let pairs = self.history.iter().zip(self.history.range(lag..));
                let run = pairs.take_while(|(late, early)| late == early).count();
                if run > best.0 {
                    best = (run, lag);
                }
            }
        }
        best.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn surprises(forecast: &mut Forecast, calls: &[u64]) -> usize {
        let observed = calls.iter().map(|&call| forecast.observe(call));
        observed.filter(|is_foreseen| !is_foreseen).count()
    }

    #[test]
    fn a_repeated_call_is_foreseen_from_its_second_time() {
        assert_eq!(surprises(&mut Forecast::default(), &[7; 10_000]), 1);
    }

    #[test]
    fn any_loop_is_learnt_in_three_rounds_whatever_came_before() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut calls = |most| -> Vec<_> {
                let len = random.usize(1..most);
                (0..len).map(|_| random.u64(..4)).collect()
            };
            let (before, layer, ending) = (calls(50), calls(6), calls(9));
            let step = [layer.repeat(seed as usize % 97), ending].concat();
            let mut forecast = Forecast::default();
            surprises(&mut forecast, &[before, step.repeat(3)].concat());
            let warm_up = step.repeat(64 / step.len());
            surprises(&mut forecast, &warm_up);
            assert_eq!(surprises(&mut forecast, &step.repeat(20)), 0, "seed {seed}");
        }
    }

    #[test]
    fn its_memory_is_bounded() {
        let mut forecast = Forecast::default();
        let calls: Vec<_> = (0..5000).collect();
        assert_eq!(surprises(&mut forecast, &calls), calls.len());
        assert_eq!(forecast.history.capacity(), REMEMBERED);
    }
}
