use std::time::Duration;

use onecopy_loader::{LineLimits, Reply, ReplySplitter};

use crate::support::{Dice, in_bytes, split, with_controls};

fn owned(stops: &[&str]) -> Vec<String> {
    stops.iter().map(|&stop| stop.to_owned()).collect()
}

/// By trying every prefix: the text before the stop that is complete first, or the longest of those.
fn before_stop<'a>(text: &'a str, stops: &[String]) -> &'a str {
    let mut prefixes = (0..=text.len()).filter_map(|end| text.get(..end));
    let cut = |prefix: &'a str| {
        let stops = stops.iter().filter(|stop| !stop.is_empty());
        stops.filter_map(|stop| prefix.strip_suffix(stop.as_str())).min_by_key(|before| before.len())
    };
    prefixes.find_map(cut).unwrap_or(text)
}

#[test]
fn code_ends_in_a_line_that_is_less_indented() {
    let tokenizer = with_controls("").tokenizer();
    let text = "a\n  b\n\t\t c\n d\n\n  e";
    for (indent, expected) in [(0, text), (1, "a\n  b\n\t\t c\n d\n"), (2, "a\n  b\n\t\t c\n "), (3, "a\n  ")] {
        let limits = LineLimits { indent, time: Some(Duration::MAX) };
        let tokens = tokenizer.encode_plain(text);
        for tokens in [in_bytes(&tokenizer, &tokens), tokens] {
            assert_eq!(split(ReplySplitter::raw(&tokenizer).with_line_limits(limits), &tokens).answer, expected);
        }
    }
}

#[test]
fn the_answer_ends_where_a_plain_search_says_however_text_is_cut() {
    let (mut dice, letters) = (Dice(3), ["a", "a", "b", "é", "è"]);
    for _ in 0..300 {
        let stops = Vec::from_iter((0..dice.below(4)).map(|_| dice.text(&letters, 0, 5)));
        let text = dice.text(&letters, 0, 40);
        let (tokenizer, tokens) = dice.cut(with_controls(""), &text);
        for tokens in [in_bytes(&tokenizer, &tokens), tokens] {
            let reply = split(ReplySplitter::raw(&tokenizer).with_stops(&stops), &tokens);
            assert_eq!(reply.answer, before_stop(&text, &stops), "{text:?}, {stops:?}");
        }
    }
}

#[test]
fn only_what_may_begin_a_stop_waits() {
    let tokenizer = with_controls("").tokenizer();
    let mut splitter = ReplySplitter::raw(&tokenizer).with_stops(&owned(&["aab"]));
    let parts = ["x", "a", "a", "a", "b", "x"].map(|text| {
        let answer = splitter.push(tokenizer.encode(text)[0]).answer;
        if splitter.has_ended() { answer + "." } else { answer }
    });
    assert_eq!(parts, ["x", "", "", "a", ".", "."]);
    assert_eq!(splitter.finish(), Reply::default());
}

#[test]
fn reasoning_is_ended_by_a_control_token_but_not_by_text() {
    let tokenizer = with_controls("<|stop|>").tokenizer();
    let reply = |written| {
        let splitter = ReplySplitter::new(&tokenizer, &[]).with_stops(&owned(&["b", "<|stop|>"]));
        let reply = split(splitter, &tokenizer.encode(written));
        format!("{}|{}", reply.reasoning, reply.answer)
    };
    assert_eq!(["<think>ab</think>cbd", "<think>a<|stop|>b", "a<|im_end|>c"].map(reply), ["ab|c", "a|", "|a"]);
}
