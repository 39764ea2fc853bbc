//! Chooses who drafts how many tokens, so that text comes fastest.

/// A draft must promise this much more speed than none, since the measurements are rough.
const MARGIN: f64 = 1.05;
/// A token that is less likely to be accepted is not drafted, since a noisy clock can make its row seem free.
const LEAST_CHANCE: f64 = 0.1;
/// A drafter that has yet to be timed is taken to be free, but gets only this depth.
const TRIAL_DEPTH: usize = 2;

/// Times, as multiples of a step with no draft.
pub struct Costs {
    /// A step with each number of drafted tokens, from none to as many as a batch has room for.
    pub steps: Vec<f64>,
    /// One token from the drafter that has weights, if that has been timed.
    pub drafted_token: Option<f64>,
}

/// The drafters that a completion can have.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// It takes no time.
    Lookup,
    /// A head or a small model.
    Weights,
}

/// The tokens that a step is expected to yield with a draft of 1 token from some drafter, of 2, and so on.
pub struct Offer(Vec<f64>);

impl Offer {
    /// `chances` are a drafter's forecast.
    pub fn new(chances: &[f64]) -> Self {
        let yields = chances.iter().scan((1.0, 1.0), |(all_right, tokens), chance| {
            *all_right *= chance;
            *tokens += *all_right;
            (*all_right >= LEAST_CHANCE).then_some(*tokens)
        });
        Self(yields.collect())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wish {
    pub source: Source,
    pub depth: usize,
}

/// A wish for each completion of a batch, given the `offers` of its drafters.
///
/// It aims at the largest product of their speeds. Unlike the sum, that does not let one completion's long drafts slow
/// all the others down. Each chooses in turn, knowing what those before it have chosen.
pub fn choose(offers: &[Vec<(Source, Offer)>], costs: &Costs) -> Vec<Option<Wish>> {
    // The tokens that have been wished for so far, and the time that drafting them takes.
    let mut taken = (0, 0.0);
    let choose_one = |own: &Vec<(Source, Offer)>| {
        let ((drafted, drafting), mut best) = (taken, (MARGIN, None));
        for &(source, Offer(ref yields)) in own {
            let each = if source == Source::Lookup { Some(0.0) } else { costs.drafted_token };
            let depths = 1..=each.map_or(TRIAL_DEPTH, |_| yields.len());
            for (depth, (tokens, step)) in depths.zip(yields.iter().zip(&costs.steps[drafted + 1..])) {
                let all_drafting = drafting + depth as f64 * each.unwrap_or(0.0);
                let slowing = (step + all_drafting) / (costs.steps[drafted] + drafting);
                let gain = tokens / slowing.powi(offers.len() as i32);
                if gain > best.0 {
                    (best, taken) = ((gain, Some(Wish { source, depth })), (drafted + depth, all_drafting));
                }
            }
        }
        best.1
    };
    offers.iter().map(choose_one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unlikely_tokens_are_not_drafted_even_if_rows_seem_free() {
        let costs = Costs { steps: vec![1.0; 16], drafted_token: None };
        let depth = |chances| choose(&[vec![(Source::Lookup, Offer::new(chances))]], &costs)[0].map(|wish| wish.depth);
        assert_eq!([depth(&[0.08; 15]), depth(&[0.5; 15]), depth(&[0.95; 15])], [None, Some(3), Some(15)]);
    }
}
