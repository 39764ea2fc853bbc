//! Chooses who drafts how many tokens, so that text comes fastest.

/// A draft must promise this much more speed than none, since the measurements are rough.
const MARGIN: f64 = 1.05;

/// Times, as multiples of a step with no draft.
pub struct Costs {
    /// A step with each number of drafted tokens, from none to as many as a batch has room for.
    pub steps: Vec<f64>,
    /// One token from each drafter.
    pub drafters: Vec<f64>,
}

/// The tokens that a step is expected to yield with a draft of 1 token from some drafter, of 2, and so on.
pub struct Offer(Vec<f64>);

impl Offer {
    /// `chances` are a drafter's forecast.
    pub fn new(chances: &[f64]) -> Self {
        let yields = chances.iter().scan((1.0, 1.0), |(all_right, tokens), chance| {
            *all_right *= chance;
            *tokens += *all_right;
            Some(*tokens)
        });
        Self(yields.collect())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Wish {
    /// The drafter's index among its completion's.
    pub drafter: usize,
    pub depth: usize,
}

/// A wish for each completion of a batch, given the `offers` of its drafters.
///
/// It aims at the largest product of their speeds. Unlike the sum, that does not let one completion's long drafts slow
/// all the others down. Each chooses in turn, knowing what those before it have chosen.
pub fn choose(offers: &[Vec<Offer>], costs: &Costs) -> Vec<Option<Wish>> {
    let (mut drafted, mut drafting) = (0, 0.0);
    let choose_one = |own: &Vec<Offer>| {
        let (time_without, mut best) = (costs.steps[drafted] + drafting, (MARGIN, None));
        for (drafter, Offer(yields)) in own.iter().enumerate() {
            for (depth, (tokens, step)) in (1..).zip(yields.iter().zip(&costs.steps[drafted + 1..])) {
                let time = step + drafting + depth as f64 * costs.drafters[drafter];
                let gain = tokens / (time / time_without).powi(offers.len() as i32);
                if gain > best.0 {
                    best = (gain, Some(Wish { drafter, depth }));
                }
            }
        }
        best.1.inspect(|wish| {
            (drafted, drafting) = (drafted + wish.depth, drafting + wish.depth as f64 * costs.drafters[wish.drafter]);
        })
    };
    offers.iter().map(choose_one).collect()
}
