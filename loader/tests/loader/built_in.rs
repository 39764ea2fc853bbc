//! The built-in templates. `published` compares eight of them with their makers' own.

use onecopy_loader::{ChatOptions, ChatTemplate, Message, Role, Thinking, ToolCall};
use serde_json::json;

use crate::support::{Small, message, metadata};

fn built_in(name: &str) -> ChatTemplate {
    ChatTemplate::built_in(name, &Small::new("bpe").tokenizer()).unwrap()
}

#[test]
fn markers_choose_the_template_and_then_the_family_does() {
    let choose = |family: &str, markers: &str, per_layer: u32| {
        let tokens = Vec::from_iter(["<unk>", "<s>", "</s>"].into_iter().chain(markers.split_whitespace()));
        let small = Small(json!({
            "general.architecture": family,
            "gemma4.embedding_length_per_layer_input": per_layer,
            "tokenizer.ggml.model": "llama",
            "tokenizer.ggml.tokens": tokens,
        }));
        ChatTemplate::built_in_name_for(&metadata(&small.0), &small.tokenizer()).unwrap()
    };
    for (family, markers, name) in [
        ("llama", "", "llama2"),
        ("llama", "<|start_header_id|>", "llama3"),
        ("llama", "<|start_header_id|> <|im_start|>", "chatml"),
        ("llama", "[INST]", "mistral"),
        ("llama", "[INST] [SYSTEM_PROMPT]", "mistral-v7"),
        ("llama", "[INST] [SYSTEM_PROMPT] [ARGS]", "mistral-v11"),
        ("llama", "[INST] [SYSTEM_PROMPT] [ARGS] [THINK]", "mistral-v13"),
        ("llama", "<|start_header_id|> <｜User｜> <think>", "deepseek-r1"),
        ("qwen2", "", "chatml"),
        ("qwen3moe", "", "qwen3"),
        ("qwen3", "<|im_start|> <think>", "qwen3"),
        ("qwen35moe", "<|im_start|> <think>", "qwen35"),
        ("phi3", "<|assistant|> <|end|>", "phi3"),
        ("phi3", "<|assistant|> <|end|> <|/tool|>", "phi4-mini"),
        ("phi3", "<|im_start|> <|im_sep|>", "phi4"),
        ("gemma3", "<start_of_turn>", "gemma"),
        ("gemma4", "<|turn>", "gemma4"),
        ("deepseek2", "[gMASK] <arg_key> <|assistant|>", "glm"),
        ("gptoss", "", "harmony"),
        ("gpt-oss", "<|channel|> <|message|> <|end|>", "harmony"),
    ] {
        assert_eq!(choose(family, markers, 0), Some(name), "{family} with {markers}");
    }
    assert_eq!([choose("gemma4", "<|turn>", 256), choose("mamba", "", 0)], [Some("gemma4-small"), None]);
}

#[test]
fn formats_that_have_no_published_template_here() {
    let talk = [Message::system("S"), Message::user("A"), Message::assistant("B"), Message::user("C")];
    for (name, prompt) in [
        ("llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nA [/INST] B </s><s>[INST] C [/INST]"),
        ("mistral-v7", "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]A[/INST]B</s>[INST]C[/INST]"),
        (
            "phi3",
            "<|system|>\nS<|end|>\n<|user|>\nA<|end|>\n<|assistant|>\nB<|end|>\n<|user|>\nC<|end|>\n<|assistant|>\n",
        ),
        ("phi4-mini", "<|system|>S<|end|><|user|>A<|end|><|assistant|>B<|end|><|user|>C<|end|><|assistant|>"),
        ("deepseek-r1", "<s>S<｜User｜>A<｜Assistant｜>B</s><｜User｜>C<｜Assistant｜><think>\n"),
        (
            "gemma4-small",
            "<s><|turn>system\nS<turn|>\n<|turn>user\nA<turn|>\n<|turn>model\nB<turn|>\n<|turn>user\nC<turn|>\n<|turn>model\n",
        ),
    ] {
        assert_eq!(built_in(name).render(&talk).unwrap(), prompt, "{name}");
    }
    let phi4 = built_in("phi4").render(&talk[1..2]).unwrap();
    assert_eq!(phi4, "<|im_start|>user<|im_sep|>A<|im_end|><|im_start|>assistant<|im_sep|>");
}

#[test]
fn every_message_is_kept_and_tools_are_taken_or_refused() {
    let talk = [Message::system("§1"), Message::user("§2"), Message::assistant("§3"), Message::user("§4")];
    let mut with_tools = ChatOptions::default();
    with_tools.tools.push(json!({}));
    let mut call = Message::assistant("");
    call.tool_calls.push(ToolCall::new("§5", Default::default()));
    for name in ChatTemplate::built_in_names() {
        let template = built_in(name);
        let prompt = template.render(&talk).unwrap();
        assert!(talk.iter().all(|message| prompt.matches(&message.content).count() == 1), "{name}: {prompt}");
        if template.takes_tools() {
            continue;
        }
        assert!(message(template.render_with(&talk, &with_tools)).contains("no tools"));
        for tool_use in [call.clone(), Message::new(Role::Tool, "§5")] {
            assert!(template.render(&[tool_use]).unwrap().contains("§5"), "{name}");
        }
    }
    assert!(ChatTemplate::built_in("vicuna", &Small::new("bpe").tokenizer()).is_none());
}

#[test]
fn a_template_obeys_exactly_when_the_prompt_changes() {
    for name in ChatTemplate::built_in_names() {
        let template = built_in(name);
        let prompt = |thinking| {
            let mut options = ChatOptions::default();
            (options.thinking, options.time) = (Some(thinking), Some(std::time::UNIX_EPOCH));
            template.render_with(&[Message::user("A")], &options).unwrap()
        };
        assert_eq!(template.obeys(Thinking::Off), prompt(Thinking::Off) != prompt(Thinking::On), "{name}");
        assert_eq!(template.obeys(Thinking::Low), prompt(Thinking::Low) != prompt(Thinking::High), "{name}");
    }
}
