//! Keeps the clock from changing a prompt's results.
//!
//! The length of a batch decides its tiles, its splits and whether it is streamed, and each of those rounds differently.
//! But a batch is cut short when a GPU has been timed as slow. So every part is computed as it would have been within the
//! span that was to be one batch.

use std::ops::Range;

#[derive(Debug, Default)]
pub struct Span {
    /// Its rows, counted from the position of its first sequence, and the first that has yet to be submitted.
    rows: Range<usize>,
    next: usize,
    /// All the rows that the next call has if it goes on with them.
    unfed: usize,
    /// The rows of the part that was last cut from it, until that is submitted.
    part: usize,
}

impl Span {
    /// The next batch's rows, of `unfed` in all from `position` on. A new span would have `wished`, and `cut` may shorten
    /// what is left of it.
    pub fn next_part<E>(
        &mut self,
        position: usize,
        unfed: usize,
        wished: usize,
        cut: impl FnOnce(usize) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if (self.next, self.unfed) != (position, unfed) || self.next == self.rows.end {
            *self = Self { rows: position..position + wished, next: position, unfed, part: 0 };
        }
        self.part = cut(self.rows.end - self.next)?;
        Ok(self.part)
    }

    /// Notes that a matmul batch is submitted, and returns the span that its `rows` are part of.
    pub fn submit(&mut self, rows: Range<usize>) -> Range<usize> {
        let part = self.next..self.next + std::mem::take(&mut self.part);
        if part != rows {
            return rows;
        }
        (self.next, self.unfed) = (rows.end, self.unfed - rows.len());
        self.rows.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The span of each token of a prompt, with batches of 512 on a GPU that allows `paces` in turn.
    fn spans(span: &mut Span, tokens: usize, paces: &[usize]) -> Vec<Range<usize>> {
        let (mut spans, mut paces) = (Vec::new(), paces.iter().cycle());
        while spans.len() < tokens {
            let (at, unfed) = (spans.len(), tokens - spans.len());
            let rows = span.next_part(at, unfed, unfed.min(512), |left| Ok::<_, ()>(left.min(*paces.next().unwrap())));
            spans.extend(vec![span.submit(at..at + rows.unwrap()); rows.unwrap()]);
        }
        spans
    }

    #[test]
    fn a_token_has_the_same_span_however_its_batch_is_cut() {
        let expected = [0..512, 512..1024, 1024..1100].map(|span| vec![span.clone(); span.len()]).concat();
        for paces in [&[512][..], &[64, 128, 512], &[64], &[256, 64]] {
            assert_eq!(spans(&mut Span::default(), 1100, paces), expected);
        }
    }

    #[test]
    fn what_follows_a_cancelled_prompt_is_a_span_of_its_own() {
        let mut span = Span::default();
        assert_eq!(span.next_part(0, 600, 512, |_| Ok::<_, ()>(64)), Ok(64));
        assert_eq!([span.submit(0..64), span.submit(0..64)], [0..512, 0..64]);
        assert_eq!(spans(&mut span, 80, &[64]), vec![0..80; 80]);
    }
}
