//! Mends a vocabulary whose writer dropped U+FEFF from the start of its tokens, as in Google's QAT files of Gemma 4.
//!
//! `//` is then there twice. The merges are intact, and still make both `//` and the token that is missing.

use std::collections::HashMap;

use super::TokenId;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// The true spelling of each token among `doubles` that has lost its mark. A double is a spelling with its two ids, in
/// order, and `has` tells whether the vocabulary has a spelling.
pub fn restore<'a>(
    doubles: impl Iterator<Item = (&'a str, [TokenId; 2])>,
    merges: &[&str],
    has: impl Fn(&str) -> bool,
) -> Vec<(TokenId, String)> {
    let doubles: HashMap<_, _> = doubles.collect();
    let mut first_merges = HashMap::new();
    for (rank, merge) in merges.iter().enumerate() {
        let joined = merge.replacen(' ', "", 1);
        if doubles.contains_key(joined.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&joined)) {
            first_merges.entry(joined).or_insert(rank);
        }
    }
    // Tokens are numbered in the order of the merges that make them. Single characters, which none makes, come last.
    let restored = |(spelling, [earlier, later]): (&str, [TokenId; 2])| {
        let marked = format!("{BYTE_ORDER_MARK}{spelling}");
        let rank = first_merges.get(&marked).filter(|_| !has(&marked))?;
        Some((if first_merges.get(spelling).is_some_and(|plain| plain < rank) { later } else { earlier }, marked))
    };
    doubles.into_iter().filter_map(restored).collect()
}
