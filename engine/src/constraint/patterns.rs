//! Finds patterns whose automaton branches so fast that each token of an answer would take seconds.
//!
//! llguidance builds states as it meets them. So a long chain of them, as for `.{1,65535}`, costs nothing, and what counts
//! is how many lie within a token's length.

use std::collections::{BTreeSet, HashSet};

use llguidance::derivre::{RegexAst, RegexBuilder};
use llguidance::regex_to_lark;

const MAX_STATES: usize = 10_000;
const CHARACTERS: usize = 8;
/// The most that exploring an automaton may cost, in the regex engine's own units.
const MAX_COST: u64 = 4_000_000;

/// Builds the start of the automaton that runs `patterns` side by side, and gives the states that this was worth.
/// A pattern that does not parse is left for llguidance to name.
pub fn explore(patterns: &BTreeSet<&str>) -> Result<usize, String> {
    let first = patterns.first().unwrap_or(&"");
    let too_complex = || {
        format!(
            "the pattern {first:?} is too complex: it has more than {MAX_STATES} states within {CHARACTERS} characters"
        )
    };
    let mut builder = RegexBuilder::new();
    // The lexer keeps the patterns' states apart. So does an ending of its own for each, which no text has.
    let apart = |(index, pattern): (u32, &&str)| {
        let ending = RegexAst::ByteLiteral([&[0xff], &index.to_le_bytes()[..]].concat());
        RegexAst::Concat(vec![RegexAst::SearchRegex(regex_to_lark(pattern, "dw")), ending])
    };
    let any = RegexAst::Or((0..).zip(patterns).map(apart).collect());
    let Ok(expression) = builder.mk(&any) else { return Ok(0) };
    let mut regex = builder.into_regex_limited(expression, MAX_COST).map_err(|_| too_complex())?;
    let characters = BTreeSet::from_iter(('\0'..='\x7f').chain(patterns.iter().flat_map(|pattern| pattern.chars())));
    let alphabet = Vec::from_iter(characters.into_iter().map(String::from));
    let (mut level, mut seen) = (vec![regex.initial_state()], HashSet::new());
    for _ in 0..CHARACTERS {
        for state in std::mem::take(&mut level) {
            let next = alphabet.iter().map(|character| regex.transition_bytes(state, character.as_bytes()));
            level.extend(next.filter(|next| !next.is_dead() && seen.insert(next.as_u32())));
            if seen.len() > MAX_STATES || regex.cost() > MAX_COST {
                return Err(too_complex());
            }
        }
    }
    Ok((seen.len() * alphabet.len() / 128).max(regex.cost() as usize / 100))
}
