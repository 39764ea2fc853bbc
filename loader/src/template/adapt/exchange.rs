//! Puts earlier calls and their results in the shape that a convention's templates need.
//!
//! Clients give ids of any form or none, and results in any order. Some templates match a result to its call by id,
//! some by place, and some write only one call of a message.

use std::collections::HashMap;
use std::mem::take;

use crate::template::{Convention, Message, Role, ToolCall};

/// The length of a call's id. Mistral's templates refuse any other length.
const ID_LENGTH: usize = 9;

/// Every call gets an id. Each result gets its call's id and name, and its call's place in the order.
pub fn arrange(messages: &[Message], convention: Option<Convention>) -> Vec<Message> {
    let (mut arranged, mut numbers) = (Vec::with_capacity(messages.len()), 1..);
    for exchange in messages.chunk_by(|_, next| next.role == Role::Tool) {
        let (mut caller, results) = (exchange[0].clone(), &exchange[1..]);
        if caller.tool_calls.is_empty() {
            arranged.push(caller);
            arranged.extend_from_slice(results);
            continue;
        }
        let (answers, strays) = pair(&exchange[0].tool_calls, results);
        for (call, number) in caller.tool_calls.iter_mut().zip(&mut numbers) {
            let given = call.id.take().filter(|id| convention != Some(Convention::Mistral) || is_mistral_id(id));
            // An id is made from the call's place, so that the prompt's start is the same in the next turn.
            call.id = given.or_else(|| Some(format!("call{:05}", number % 100_000u64)));
        }
        let answer = |(call, result): (&ToolCall, Option<&Message>)| {
            Some(Message { tool_call_id: call.id.clone(), tool_name: Some(call.name.clone()), ..result?.clone() })
        };
        let answers = Vec::from_iter(caller.tool_calls.iter().zip(answers).map(answer));

        // Harmony's template refuses text beside reasoning. Gemma's would write it after the results, and end the turn.
        if matches!(convention, Some(Convention::Harmony | Convention::Gemma)) && !caller.content.is_empty() {
            let gap = if caller.reasoning.is_empty() { "" } else { "\n\n" };
            caller.reasoning.extend([gap, &take(&mut caller.content)]);
        }
        if matches!(convention, Some(Convention::Harmony | Convention::Llama)) {
            for (call, answer) in take(&mut caller.tool_calls).into_iter().zip(answers) {
                let first = std::mem::replace(&mut caller, Message::assistant(""));
                arranged.push(Message { tool_calls: vec![call], ..first });
                arranged.extend(answer);
            }
        } else {
            arranged.push(caller);
            arranged.extend(answers.into_iter().flatten());
        }
        arranged.extend(strays.into_iter().cloned());
    }
    arranged
}

fn is_mistral_id(id: &str) -> bool {
    id.len() == ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Each call's result, and the results that answer no call. They are matched by id, then by name, then in order.
fn pair<'a>(calls: &[ToolCall], results: &'a [Message]) -> (Vec<Option<&'a Message>>, Vec<&'a Message>) {
    type Key<T> = fn(&T) -> Option<&str>;
    let keys: [(Key<ToolCall>, Key<Message>); 3] = [
        (|call| call.id.as_deref(), |result| result.tool_call_id.as_deref()),
        (|call| Some(&call.name), |result| result.tool_name.as_deref()),
        (|_| Some(""), |result| result.tool_name.is_none().then_some("")),
    ];
    let (mut answers, mut strays) = (vec![None; calls.len()], Vec::from_iter(results));
    for (of_call, of_result) in keys {
        let mut waiting = HashMap::<_, Vec<_>>::new();
        for (place, call) in calls.iter().enumerate().rev().filter(|&(place, _)| answers[place].is_none()) {
            if let Some(key) = of_call(call) {
                waiting.entry(key).or_default().push(place);
            }
        }
        strays.retain(|&result| {
            let place = of_result(result).and_then(|key| waiting.get_mut(key)?.pop());
            place.map(|place| answers[place] = Some(result)).is_none()
        });
    }
    (answers, strays)
}
