use onecopy_loader::{ChatTemplate, Message, Reply, ReplySplitter, TokenId, Tokenizer};

use crate::support::Small;

const CONTROL: u32 = 3;

fn with_controls(spellings: &str) -> Tokenizer {
    Small::new("bpe")
        .plus(&Vec::from_iter(spellings.split_whitespace().map(|spelling| (spelling, CONTROL))))
        .tokenizer()
}

fn split_tokens(tokenizer: &Tokenizer, prompt: &str, tokens: &[TokenId]) -> Reply {
    let (mut splitter, mut reply) = (ReplySplitter::new(tokenizer, &tokenizer.encode(prompt)), Reply::default());
    tokens.iter().for_each(|&token| reply.push(&splitter.push(token)));
    reply.push(&splitter.finish());
    reply
}

/// Each case is a prompt, what the model writes, and the reasoning and answer in that. It is fed as the tokenizer
/// would have it, and again with its text a byte at a time.
#[track_caller]
fn check(tokenizer: &Tokenizer, cases: &[[&str; 4]]) {
    let byte_token = |byte: &u8| (0..).find(|&id| tokenizer.piece(id) == [*byte]).unwrap();
    let in_bytes = |&id: &TokenId| match tokenizer.piece(id) {
        [] => vec![id],
        piece => piece.iter().map(byte_token).collect(),
    };
    for [prompt, written, reasoning, answer] in cases {
        let tokens = tokenizer.encode(written);
        for tokens in [tokens.iter().flat_map(in_bytes).collect(), tokens] {
            let reply = split_tokens(tokenizer, prompt, &tokens);
            assert_eq!([&reply.reasoning, &reply.answer], [reasoning, answer], "{prompt:?}, then {written:?}");
        }
    }
}

const OPENED: &str = "<|im_start|>assistant\n<think>\n";

const TAGS: &[[&str; 4]] = &[
    ["Q", "<think>\nA  <b>é\n\nB\n</think>\n\nC 😀\n", "A  <b>é\n\nB", "C 😀\n"],
    ["Q", "\n<think>\n\n</think>\n\nC", "", "C"],
    ["Q", "<think>cut short </thi", "cut short </thi", ""],
    ["Q", "    indented <thin", "", "    indented <thin"],
    ["Q", " <thi", "", " <thi"],
    [OPENED, "A\n</think>\n\nC", "A", "C"],
    [OPENED, "<think>\nA</think>C", "A", "C"],
    [OPENED, "</think>C", "", "C"],
    [OPENED, "<", "<", ""],
    ["<think>\n\n</think>\n\n", "C", "", "C"],
];

#[test]
fn think_tags_part_a_reply() {
    check(&with_controls(""), TAGS);
    check(&with_controls("<think> </think>"), TAGS);
    check(&with_controls("[THINK] [/THINK]"), &[["[THINK]how[/THINK]Q", "[THINK]A[/THINK]C", "A", "C"]]);
}

#[test]
fn a_tag_in_an_answer_or_a_question_is_text() {
    let answer = "Write <think>A</think> first.";
    let question = "<|im_start|>user\n<think><|im_end|><|im_start|>";
    check(&with_controls(""), &[["Q", answer, "", answer], [question, "C", "", "C"]]);
}

#[test]
fn gemmas_channels_part_a_reply() {
    check(
        &with_controls("<|turn> <|channel> <channel|>"),
        &[
            ["<|turn>model\n", "<|channel>thought\nA\nB\n<channel|>C", "A\nB", "C"],
            ["<|turn>model\n", "<|channel>thought<channel|>C", "", "C"],
            ["<|turn>model\n", "<|channel>though A<channel|>C", "though A", "C"],
            ["<|turn>model\n", "thought\nC", "", "thought\nC"],
            ["<|turn>model\n<|channel>thought\n<channel|>", "C", "", "C"],
            ["<|turn>model\n<|channel>thought\n", "A<channel|>C", "A", "C"],
        ],
    );
}

#[test]
fn harmonys_channels_part_a_reply() {
    let prompt = "<|start|>user<|message|>Q<|end|><|start|>assistant";
    let say = |header: &str, text: &str| format!("<|channel|>{header}<|message|>{text}<|end|><|start|>assistant");
    let (thought, answer, long) = (say("analysis", "A"), "<|channel|>final<|message|>C </think>", "word ".repeat(99));
    let call = "<|channel|>commentary <|constrain|>json<|message|>{}";
    check(
        &with_controls("<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|return|>"),
        &[
            [prompt, &format!("{thought}{answer}"), "A", "C </think>"],
            [prompt, &format!("{thought}{thought}{}{answer}", say("commentary", "B")), "A\n\nA", "B\n\nC </think>"],
            [prompt, &format!("{thought} to=functions.f{call}"), "A\n\n{}", ""],
            [prompt, &format!("{}{answer}", say("commentary to=functions.f", "{}")), "{}", "C </think>"],
            [prompt, &format!("{thought}<|channel|>fin"), "A", ""],
            [prompt, &thought, "A", ""],
            [prompt, "No header.", "", "No header."],
            [prompt, &long, "", long.trim_start()],
            [&format!("{prompt}<|channel|>final<|message|>"), "C", "", "C"],
        ],
    );
}

#[test]
fn text_comes_as_soon_as_it_is_certain() {
    let tokenizer = with_controls("");
    let mut splitter = ReplySplitter::new(&tokenizer, &tokenizer.encode(OPENED));
    let parts = ["a", "<", "b", " ", "</think>", "c", "<"].map(|text| {
        let part = splitter.push(tokenizer.encode(text)[0]);
        format!("{}|{}", part.reasoning, part.answer)
    });
    assert_eq!(parts, ["a|", "|", "<b|", "|", "|", "|c", "|<"]);
}

/// Otherwise the space would double when the answer goes back into a prompt.
#[test]
fn sentencepieces_own_space_is_not_part_of_the_answer() {
    let tokenizer = Small::new("sentencepiece").tokenizer();
    let tokens = tokenizer.encode_plain("Hello");
    let answers = ["<|im_start|>", "assistant\n"].map(|prompt| split_tokens(&tokenizer, prompt, &tokens).answer);
    assert_eq!(answers, ["Hello", " Hello"]);
}

#[test]
fn a_reply_goes_back_to_a_template_in_two_fields() {
    let tokenizer = with_controls("");
    let message = Message::from(split_tokens(&tokenizer, OPENED, &tokenizer.encode("A</think>C")));
    let source =
        "{% for m in messages %}{{ m.reasoning_content }}/{{ m.thinking is defined }}/{{ m.content }} {% endfor %}";
    let template = ChatTemplate::from_source(source, &tokenizer).unwrap();
    assert_eq!(template.render(&[message, Message::user("Q")]).unwrap(), "A/True/C /False/Q ");
}
