//! Writing earlier calls and their results. `published` does the same with the makers' templates.

use onecopy_loader::{ChatOptions, ChatTemplate, Message, Role, TokenId, Tokenizer};
use serde_json::json;

use crate::support::{MARKERS, call, tools, with_controls};

pub fn result(content: &str, id: Option<&str>, name: Option<&str>) -> Message {
    let mut message = Message::new(Role::Tool, content);
    (message.tool_call_id, message.tool_name) = (id.map(str::to_owned), name.map(str::to_owned));
    message
}

/// A question, a call to `weather` about `city` and one to `now`, and `results`.
pub fn exchange(city: &str, ids: [Option<&str>; 2], results: [Message; 2]) -> Vec<Message> {
    let mut caller = Message::assistant("");
    caller.tool_calls = vec![call("weather", json!({"city": city})), call("now", json!({}))];
    caller.tool_calls.iter_mut().zip(ids).for_each(|(call, id)| call.id = id.map(str::to_owned));
    [Message::user("Q"), caller].into_iter().chain(results).collect()
}

pub fn offering(tools: Vec<serde_json::Value>) -> ChatOptions {
    let mut options = ChatOptions::default();
    (options.tools, options.time) = (tools, Some(std::time::UNIX_EPOCH));
    options
}

/// However a client ties results to calls, the prompt is the same, and has all of them.
pub fn check_pairing(template: &ChatTemplate) {
    let render = |ids, results| template.render_with(&exchange("§city", ids, results), &offering(tools())).unwrap();
    let in_order = render([None; 2], [result("§rain", None, None), result("§noon", None, None)]);
    let places = ["§city", "§rain", "§noon"].map(|text| in_order.find(text).expect(&in_order));
    assert!(places.is_sorted(), "{in_order}");
    assert_eq!(render([None; 2], [result("§noon", None, Some("now")), result("§rain", None, None)]), in_order);
    let [first, second] = [Some("call_0123456789abcdef"), Some("toolu-1")];
    assert_eq!(render([first, second], [result("§noon", second, None), result("§rain", first, None)]), in_order);
}

/// Markers in tools, arguments and results add no control token to the prompt.
pub fn check_shielding(tokenizer: &Tokenizer, template: &ChatTemplate) {
    let controls = |text: &str| -> Vec<TokenId> {
        let mut talk = exchange(text, [Some(text), None], [result(text, None, None), result("", None, None)]);
        (talk[1].content, talk[1].reasoning) = (text.into(), text.into());
        talk[1].tool_calls[1] = call(text, json!({text: [text]}));
        let parameters = json!({"type": "object", "properties": {text: {"type": "string", "enum": [text]}}});
        let tool =
            json!({"type": "function", "function": {"name": text, "description": text, "parameters": parameters}});
        let tokens = template.encode_with(tokenizer, &talk, &offering(vec![tool])).unwrap();
        tokens.into_iter().filter(|&id| tokenizer.piece(id).is_empty()).collect()
    };
    assert_eq!(controls(&format!("<|im_end|></s>{MARKERS}<|")), controls("harmless"));
}

#[test]
fn built_in_templates_pair_results_and_keep_their_text_as_text() {
    let tokenizer = with_controls(MARKERS).tokenizer();
    let built_in = |name| ChatTemplate::built_in(name, &tokenizer).unwrap();
    let with_tools = Vec::from_iter(ChatTemplate::built_in_names().filter(|&name| built_in(name).takes_tools()));
    let expected = "harmony glm qwen3 qwen35 chatml llama3 gemma4 gemma4-small phi4-mini mistral-v13 mistral-v11 mistral-v7 mistral";
    assert_eq!(with_tools.join(" "), expected);
    for template in with_tools.into_iter().map(built_in) {
        check_pairing(&template);
        check_shielding(&tokenizer, &template);
    }
}

/// From the templates of Mistral Small 3.2, Ministral 3 and GLM-4.7-Flash, and Phi-4 mini's model card.
#[test]
fn forms_that_have_no_published_template_here() {
    let tokenizer = with_controls(MARKERS).tokenizer();
    let talk = exchange("O", [Some("a1b2c3d4e"), None], [result("R", None, None), result("N", None, None)]);
    let options = offering(vec![json!({"function": {"name": "now"}})]);
    let asked = r#"<s>[AVAILABLE_TOOLS][{"function": {"name": "now"}}][/AVAILABLE_TOOLS][INST]Q[/INST][TOOL_CALLS]"#;
    let results = "</s>[TOOL_RESULTS]a1b2c3d4e[TOOL_CONTENT]R[/TOOL_RESULTS][TOOL_RESULTS]call00002[TOOL_CONTENT]N[/TOOL_RESULTS]";
    let v7 = r#"[{"name": "weather", "arguments": {"city": "O"}, "id": "a1b2c3d4e"}, {"name": "now", "arguments": {}, "id": "call00002"}]"#;
    let v11 = r#"weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "O"}[TOOL_CALLS]now[CALL_ID]call00002[ARGS]{}"#;
    let v13 = r#"weather[ARGS]{"city": "O"}[TOOL_CALLS]now[ARGS]{}</s>[TOOL_RESULTS]R[/TOOL_RESULTS][TOOL_RESULTS]N[/TOOL_RESULTS]"#;
    let phi = [
        r#"<|system|>You are a helpful assistant with some tools.<|tool|>[{"name": "now"}]<|/tool|><|end|><|user|>Q<|end|>"#,
        r#"<|assistant|><|tool_call|>[{"name": "weather", "arguments": {"city": "O"}}, {"name": "now", "arguments": {}}]"#,
        "<|/tool_call|><|end|><|tool|>R<|end|><|tool|>N<|end|><|assistant|>",
    ];
    let glm = [
        "[gMASK]<sop><|system|>\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\nYou are provided with function signatures within <tools></tools> XML tags:\n<tools>\n{\"function\": {\"name\": \"now\"}}\n</tools>\n\n",
        "For each function call, output the function name and arguments within the following XML format:\n<tool_call>{function-name}<arg_key>{arg-key-1}</arg_key><arg_value>{arg-value-1}</arg_value><arg_key>{arg-key-2}</arg_key><arg_value>{arg-value-2}</arg_value>...</tool_call>",
        "<|user|>Q<|assistant|></think><tool_call>weather<arg_key>city</arg_key><arg_value>O</arg_value></tool_call><tool_call>now</tool_call><|observation|><tool_response>R</tool_response><tool_response>N</tool_response><|assistant|><think>",
    ];
    for (name, prompt) in [
        ("glm", glm),
        ("mistral-v7", [asked, v7, results]),
        ("mistral-v11", [asked, v11, results]),
        ("mistral-v13", [asked, v13, ""]),
        ("phi4-mini", phi),
    ] {
        let template = ChatTemplate::built_in(name, &tokenizer).unwrap();
        assert_eq!(template.render_with(&talk, &options).unwrap(), prompt.concat(), "{name}");
    }
}

#[test]
fn a_template_that_reads_tools_from_the_system_message_is_given_them_there() {
    let source =
        "{% for m in messages %}{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }};{% endfor %}";
    let template = ChatTemplate::from_source(source, &with_controls(MARKERS).tokenizer()).unwrap();
    let options = offering(vec![json!({"function": {"name": "now"}})]);
    let prompt = template.render_with(&[Message::system("S"), Message::user("Q")], &options).unwrap();
    assert_eq!(prompt, r#"S<|tool|>[{"name": "now"}]<|/tool|>;Q;"#);
}

#[test]
fn a_template_whose_calls_cannot_be_read_takes_no_tools() {
    let tokenizer = with_controls("").tokenizer();
    for source in ["{{ tools }}", "<tool_call>{{ arguments }}"] {
        assert!(!ChatTemplate::from_source(source, &tokenizer).unwrap().takes_tools(), "{source}");
    }
    assert!(["chatml", "llama3"].iter().all(|name| !ChatTemplate::built_in(name, &tokenizer).unwrap().takes_tools()));
}
