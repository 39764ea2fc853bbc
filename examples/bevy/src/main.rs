//! A lighthouse keeper talks while the scene animates. The model runs on Bevy's own device, a slice in each frame.
//!
//! `cargo run -- MODEL.gguf [MILLISECONDS]`

mod scene;

use std::time::Duration;

use bevy::ecs::schedule::ScheduleLabel;
use bevy::prelude::*;
use bevy::render::renderer::{RenderAdapter, RenderDevice, RenderQueue};
use bevy::render::{MainWorld, RenderApp};
use onecopy::device::Gpu;
use onecopy::{Chat, Loading, Message, Options};

use crate::scene::Speech;

/// The most that the model may take of the device's memory.
const BUDGET: u64 = 4 << 30;
const QUESTIONS: [&str; 3] =
    ["Tell me about your cat.", "What was the worst storm that you saw?", "What is your day like?"];

#[derive(Resource)]
struct Settings {
    model: String,
    /// The model's share of each frame.
    allowance: Duration,
}

#[derive(Resource, Deref, DerefMut)]
struct ModelLoading(Loading);

#[derive(Resource, Deref, DerefMut)]
struct Keeper(Chat);

/// This runs after one frame has been submitted and before the next is rendered. `Update` would not do, since it runs
/// beside the render thread, and wgpu fails if one thread submits while another resizes the window's surface.
#[derive(ScheduleLabel, Debug, Clone, PartialEq, Eq, Hash)]
struct BetweenFrames;

fn main() -> Result<AppExit> {
    let mut arguments = std::env::args().skip(1);
    let model = arguments.next().ok_or("usage: onecopy-bevy MODEL.gguf [MILLISECONDS]")?;
    let allowance = Duration::from_millis(arguments.next().map_or(Ok(4), |text| text.parse())?);

    let window = Window { title: "onecopy in Bevy".into(), resolution: (800, 450).into(), ..default() };
    let mut app = App::new();
    app.add_plugins((DefaultPlugins.set(WindowPlugin { primary_window: Some(window), ..default() }), scene::plugin))
        .insert_resource(Settings { model, allowance })
        .add_systems(Startup, load.pipe(show_error))
        .add_systems(BetweenFrames, await_model.pipe(show_error).run_if(resource_exists::<ModelLoading>))
        .add_systems(Update, ask.pipe(show_error).run_if(resource_exists::<Keeper>))
        .add_systems(BetweenFrames, talk.pipe(show_error).run_if(resource_exists::<Keeper>));
    app.sub_app_mut(RenderApp)
        .add_systems(ExtractSchedule, |mut world: ResMut<MainWorld>| world.run_schedule(BetweenFrames));
    Ok(app.run())
}

/// Bevy opens its device with all that the adapter offers, so onecopy has nothing to ask for.
fn load(
    (adapter, device, queue): (Res<RenderAdapter>, Res<RenderDevice>, Res<RenderQueue>),
    settings: Res<Settings>,
    mut commands: Commands,
) -> onecopy::Result<()> {
    let mut options = Options::default();
    options.gpus = vec![Gpu::adopt(&adapter, device.wgpu_device(), &queue, BUDGET)?];
    // An app would name its own cache folder. With none, every load tunes the kernels again.
    options.tuning_folder = Some(concat!(env!("CARGO_MANIFEST_DIR"), "/target/tuning").into());
    // A cache that grew would pause the speech, and layers on the CPU would lengthen frames.
    (options.context, options.spill) = (Some(1024), false);
    commands.insert_resource(ModelLoading(Loading::open(&settings.model, &options)));
    Ok(())
}

fn await_model(
    mut loading: ResMut<ModelLoading>,
    mut speech: ResMut<Speech>,
    settings: Res<Settings>,
    mut commands: Commands,
) -> onecopy::Result<()> {
    speech.caption = loading.status().to_string();
    if let Some(model) = loading.poll(settings.allowance)? {
        info!("Loaded the model");
        speech.caption = "Press Space to ask the keeper something.".into();
        commands.remove_resource::<ModelLoading>();
        commands.insert_resource(Keeper(model.chat()?));
    }
    Ok(())
}

fn ask(
    keys: Res<ButtonInput<KeyCode>>,
    mut keeper: ResMut<Keeper>,
    mut speech: ResMut<Speech>,
    mut asked: Local<usize>,
) -> onecopy::Result<()> {
    if keys.just_pressed(KeyCode::Space) {
        let question = QUESTIONS[*asked % QUESTIONS.len()];
        *asked += 1;
        // The keeper forgets each talk, so the context never fills. Her story is cached, and is prefilled only once.
        keeper.stop();
        keeper.messages = vec![Message::system(include_str!("keeper.txt"))];
        (keeper.limit, keeper.sampling.seed) = (100, *asked as u64);
        keeper.send(Message::user(question))?;
        *speech = Speech { caption: format!("You: {question}"), ..default() };
    }
    Ok(())
}

fn talk(mut keeper: ResMut<Keeper>, mut speech: ResMut<Speech>, settings: Res<Settings>) -> onecopy::Result<()> {
    if keeper.is_writing() {
        speech.words += &keeper.poll(settings.allowance)?.answer;
        speech.is_talking = keeper.is_writing() && !speech.words.is_empty();
        if let Some(summary) = keeper.summary() {
            info!("{summary}");
        }
    }
    Ok(())
}

fn show_error(In(outcome): In<onecopy::Result<()>>, mut speech: ResMut<Speech>, mut commands: Commands) {
    if let Err(error) = outcome {
        error!("{error}");
        *speech = Speech { caption: "The model has failed.".into(), words: error.to_string(), is_talking: false };
        commands.remove_resource::<ModelLoading>();
        commands.remove_resource::<Keeper>();
    }
}
