//! Ends a stream of text before a stop string, which may arrive in pieces.

pub struct StopFilter<'a> {
    stops: &'a [String],
    /// What may yet turn out to begin a stop string.
    held: String,
    stopped: bool,
}

impl<'a> StopFilter<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        Self { stops, held: String::new(), stopped: false }
    }

    /// Returns the text that is now certain to come before any stop.
    pub fn push(&mut self, text: &str) -> String {
        if self.stopped {
            return String::new();
        }
        self.held.push_str(text);
        if let Some(at) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.stopped = true;
            self.held.truncate(at);
            return self.finish();
        }
        let begins_stop = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let certain = self.held.char_indices().map(|(at, _)| at).find(begins_stop).unwrap_or(self.held.len());
        self.held.drain(..certain).collect()
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped
    }

    /// The stream has ended: returns what was held back.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_ends_before_the_first_stop_however_it_is_cut() {
        let stops = ["aab".to_owned(), "é!".to_owned()];
        for (text, expected) in [("xaaab y", "xa"), ("caé é! aab", "caé "), ("no stop aa", "no stop aa"), ("aab", "")]
        {
            let characters: Vec<char> = text.chars().collect();
            for size in 1..=characters.len() {
                let mut filter = StopFilter::new(&stops);
                let shown: String =
                    characters.chunks(size).map(|piece| filter.push(&String::from_iter(piece))).collect();
                assert_eq!(filter.has_stopped(), text != expected);
                assert_eq!(shown + &filter.finish(), expected, "in pieces of {size}");
            }
        }
    }

    #[test]
    fn only_a_possible_stop_is_held_back() {
        let stops = ["END".to_owned()];
        let mut filter = StopFilter::new(&stops);
        assert_eq!(filter.push("the EN"), "the ");
        assert_eq!(filter.push("TRY"), "ENTRY");
    }
}
