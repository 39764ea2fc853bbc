//! Keeps the clock from deciding whether tokens are streamed.
//!
//! A GPU and the CPU round differently, and the length of a batch decides between them. But a batch is cut short when a
//! GPU has been timed as slow. So every part counts as long as the span that would have been one batch.

#[derive(Debug, Default)]
pub struct Span {
    rows: usize,
    /// Its rows that have yet to be submitted, and all the rows that the next call has if it goes on with them.
    left: usize,
    unfed: usize,
    /// The rows of the part that was last cut from it, until that is submitted.
    part: usize,
}

impl Span {
    /// The next batch's rows, of `unfed` in all. A new span would have `wished`, and `cut` may shorten what is left of it.
    pub fn next_part<E>(
        &mut self,
        unfed: usize,
        wished: usize,
        cut: impl FnOnce(usize) -> Result<usize, E>,
    ) -> Result<usize, E> {
        if self.unfed != unfed || !(1..=wished).contains(&self.left) {
            *self = Self { rows: wished, left: wished, unfed, part: 0 };
        }
        self.part = cut(self.left)?;
        Ok(self.part)
    }

    /// Notes that a matmul batch of `rows` is submitted, and returns the length that it counts as.
    pub fn submit(&mut self, rows: usize) -> usize {
        if std::mem::take(&mut self.part) != rows {
            return rows;
        }
        (self.left, self.unfed) = (self.left - rows, self.unfed - rows);
        self.rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The length that each token of a prompt counts as, with batches of 512 on a GPU that allows `paces` in turn.
    fn lengths(span: &mut Span, tokens: usize, paces: &[usize]) -> Vec<usize> {
        let (mut lengths, mut paces) = (Vec::new(), paces.iter().cycle());
        while lengths.len() < tokens {
            let unfed = tokens - lengths.len();
            let rows = span.next_part(unfed, unfed.min(512), |left| Ok::<_, ()>(left.min(*paces.next().unwrap())));
            lengths.extend(vec![span.submit(rows.unwrap()); rows.unwrap()]);
        }
        lengths
    }

    #[test]
    fn a_token_counts_the_same_however_its_batch_is_cut() {
        for paces in [&[512][..], &[32, 128, 512], &[16], &[256, 64]] {
            assert_eq!(lengths(&mut Span::default(), 1100, paces), [vec![512; 1024], vec![76; 76]].concat());
        }
    }

    #[test]
    fn what_follows_a_cancelled_prompt_counts_as_its_own_length() {
        let mut span = Span::default();
        assert_eq!(span.next_part(600, 512, |_| Ok::<_, ()>(32)), Ok(32));
        assert_eq!([span.submit(32), span.submit(32)], [512, 32]);
        assert_eq!(lengths(&mut span, 40, &[32]), [40; 40]);
    }
}
