//! A fast 64-bit digest that is the same on every platform and build. It guards against mistakes
//! of members, not against attackers.

/// Folds `words` into `seed`. Each step is a bijection, so one changed word changes the result.
#[inline(always)]
pub(crate) fn mix(seed: u64, words: impl IntoIterator<Item = u64>) -> u64 {
    let mut state = scramble(seed);
    for word in words {
        state = scramble(state ^ word);
    }
    state
}

#[inline(always)]
fn scramble(word: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let word = word.wrapping_add(ODD).wrapping_mul(ODD);
    (word ^ word >> 32).wrapping_mul(ODD).rotate_left(29)
}
