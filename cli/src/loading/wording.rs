//! A plan in words.

use onecopy::device::DeviceKind;
use onecopy::plan::{ContextChoice, DevicePlan, DrafterKind};
use onecopy::{Options, Plan, Projector, frontend};

use crate::text::mib;

/// The plan in one line.
pub fn summary(plan: &Plan, options: &Options, reason: &str) -> String {
    let working: Vec<_> = plan.devices.iter().filter(|device| device.computes()).collect();
    let place = match working[..] {
        [only] if only.index.is_none() && !options.gpus.is_empty() => "every layer on the CPU".to_owned(),
        [only] => format!("every layer on {}, because {reason}", label(only)),
        _ => {
            let share = |device: &&DevicePlan| format!("{} on {}", share(plan, device), label(device));
            working.iter().map(share).collect::<Vec<_>>().join(", ")
        }
    };
    let more = match plan.devices.iter().map(|device| device.bytes.total()).sum::<u64>() - plan.reserved_bytes() {
        0 => String::new(),
        bytes => format!(", {} more as the context fills", mib(bytes)),
    };
    let checkpoints = match plan.pools.iter().map(|pool| pool.checkpoint_bytes).sum::<u64>() {
        _ if plan.checkpoints == Some(0) => " and no RAM left for checkpoints, so a chat may be read again".into(),
        0 => String::new(),
        bytes => format!(" and up to {} for checkpoints", mib(bytes.next_multiple_of(1 << 20))),
    };
    let limit = limit(plan, options).map(|limit| format!("; {limit}")).unwrap_or_default();
    let context = match options.context.filter(|&asked| asked < plan.context) {
        Some(asked) => format!("{asked} (up to {} with num_ctx)", plan.context),
        None => format!("{}{}", plan.context, context_reason(plan)),
    };
    format!("{place}; {}{more}{checkpoints}, context {context}{limit}", mib(plan.reserved_bytes()))
}

/// A line for each GPU that the plan leaves out for its speed.
pub fn slow_gpus(plan: &Plan) -> impl Iterator<Item = String> {
    let line =
        |name| format!("{name} is not used, since the CPU decodes faster; name it in --device to use it all the same");
    plan.slower_than_cpu.iter().map(line)
}

/// Where the model's drafter runs, or why it does not, if there is one.
pub fn drafter(plan: &Plan) -> Option<String> {
    let drafter = plan.drafter.as_ref()?;
    let name = match drafter.kind {
        DrafterKind::Block => "the model's draft block",
        DrafterKind::Assistant => "the model's assistant",
        _ => "the small model",
    };
    Some(match (&drafter.left_out, drafter.device.as_deref()) {
        (Some(why), _) => format!("{name} does not draft: {why}"),
        (None, None | Some("CPU")) => format!("{name} drafts on the CPU, in {}", mib(drafter.bytes)),
        (None, Some(device)) => format!("{name} drafts on {device}, in {}", mib(drafter.bytes)),
    })
}

/// Where the model's vision tower would run, or why it cannot, if there is one and it is wanted.
pub fn tower(plan: &Plan, options: &Options) -> Option<String> {
    let tower = plan.tower.as_ref().filter(|_| !matches!(options.projector, Projector::Off))?;
    let place = match (&tower.left_out, tower.device.as_deref()) {
        (Some(why), _) => return Some(format!("the model cannot look at images: {why}")),
        (None, None | Some("CPU")) => "the CPU",
        (None, Some(device)) => device,
    };
    let why = tower.on_cpu_because.as_ref().map(|why| format!(", because {why}")).unwrap_or_default();
    let (size, tokens) = (mib(tower.bytes), tower.image_tokens);
    Some(format!(
        "the vision tower takes {size} on {place} once an image comes{why}; an image has up to {tokens} tokens"
    ))
}

/// How much of the model one of several devices computes.
pub fn share(plan: &Plan, device: &DevicePlan) -> String {
    let (all, layers, experts) = (plan.layers, device.layers.len(), device.experts.len());
    match (layers, experts) {
        (0, 0) => "the output".into(),
        _ if !experts_are_apart(plan) => format!("{layers} of {all} layers"),
        (_, 0) => format!("the attention of {layers} of {all} layers"),
        (0, _) => format!("the experts of {experts} of {all} layers"),
        _ => format!("the attention of {layers} of {all} layers and the experts of {experts}"),
    }
}

/// Whether any layer's experts are on another device than its attention.
pub fn experts_are_apart(plan: &Plan) -> bool {
    plan.devices.iter().any(|device| device.experts.clone().any(|layer| !device.layers.contains(&layer)))
}

/// Why the whole model is not on the best GPU, if there is one and it is not.
pub fn limit(plan: &Plan, options: &Options) -> Option<String> {
    let best = &options.gpus.first()?.info().name;
    let cpu = plan.devices.iter().find(|device| device.index.is_none());
    let (pinned, on_cpu) = (options.cpu_expert_layers, cpu.map_or(0, |cpu| cpu.experts.end));
    match options.gpu_layers {
        Some(layers) if layers < plan.layers => Some(format!("--gpu-layers is {layers}")),
        _ if (1..=pinned).contains(&on_cpu) => {
            Some(if pinned == usize::MAX { "--cpu-moe is set".into() } else { format!("--n-cpu-moe is {pinned}") })
        }
        _ => plan.overflow.map(|overflow| format!("to hold it all, {best} is {overflow}")),
    }
}

pub fn context_reason(plan: &Plan) -> &'static str {
    match plan.context_choice {
        ContextChoice::ModelLimit => " (the model's limit)",
        ContextChoice::Default | ContextChoice::Shortened => " (as much as fits)",
        _ => "",
    }
}

/// What to do about a text of `needed` tokens that does not fit a `context`. It follows "shorten it".
pub fn other_remedies(plan: &Plan, needed: usize, context: usize) -> String {
    let setting = (plan.context_choice == ContextChoice::Asked).then_some("--ctx");
    frontend::remedies(plan, needed, context, setting).iter().map(|remedy| format!(", or {remedy}")).collect()
}

pub fn label(device: &DevicePlan) -> String {
    match device.kind {
        None => "the CPU".into(),
        Some(DeviceKind::Software) => format!("{} [software]", device.name),
        Some(_) => device.name.clone(),
    }
}
