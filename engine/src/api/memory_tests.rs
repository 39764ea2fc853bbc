//! Contexts that grow, and models that share a machine, with real executors.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::scheduler_tests::{alone, finish, in_frames, request};
use super::tests::{options, prompt, shape};
use crate::plan::{Amounts, Memory};
use crate::runtime::planner::Planner;
use crate::state::{Ledger, Record, Terms};
use crate::synthetic::Shape;
use crate::{Error, EventKind, Gguf, Message, Model, Options, Scheduler, testing};

const CONTEXT: u32 = 4096;

fn file(shape: &Shape) -> Gguf {
    testing::altered(shape, |keys| _ = keys.set(format!("{}.context_length", shape.family), CONTEXT), |_, _| ())
}

fn growing(gpus: usize) -> Options {
    Options { context: None, ..options(gpus) }
}

fn load(shape: &Shape, options: &Options) -> Model {
    Model::load(file(shape), options, |_| ControlFlow::Continue(())).unwrap()
}

/// Loads a model on a machine whose models may have `ram` between them.
fn load_within(ram: u64, ledger: &Arc<Ledger>, shape: &Shape, options: &Options) -> Model {
    let file = file(shape);
    let mut planner = Planner::in_ledger(file.header(), options, ledger, &[]).unwrap();
    planner.machine.ram = ram - (promised(ledger) - planner.spare.of(Memory::Ram));
    planner.load(file, &|_| ControlFlow::Continue(())).unwrap()
}

fn promised(ledger: &Ledger) -> u64 {
    ledger.records().iter().map(Record::promised).map(|promised| promised.of(Memory::Ram)).sum()
}

/// What a model takes at first, and what its whole context adds to that, with room to resize.
fn sizes(shape: &Shape, options: &Options) -> (u64, u64) {
    let plan = crate::plan(file(shape).header(), options).unwrap();
    let peak: u64 = plan.costs.iter().map(|costs| costs.peak(|keeping| keeping.share(plan.capacity()))).sum();
    (plan.reserved_bytes(), peak - plan.reserved_bytes())
}

fn topic(number: usize, len: usize) -> Vec<u32> {
    prompt(number + len)[number..].to_vec()
}

#[test]
fn a_context_takes_memory_as_it_fills_and_gives_it_back() {
    let model = load(&Shape { layers: 1, ..shape() }, &growing(1));
    let (plan, first) = (model.plan(), model.gpu_bytes());
    assert_eq!((plan.context, plan.reserved_context, first), (4096, 1024, plan.reserved_bytes()));
    let mut sessions = [(); 9].map(|()| model.session().unwrap());
    sessions[0].feed(&prompt(1024)).unwrap();
    assert_eq!(model.gpu_bytes(), first);
    sessions[1].feed(&prompt(1100)).unwrap();
    assert!(model.gpu_bytes() > first);
    // The pages of the second move down, into the room that the first has left.
    let mut second = sessions.into_iter().nth(1).unwrap();
    let expected = second.fork().unwrap().logits(&[1]).unwrap();
    model.clear_cache();
    assert_eq!(model.gpu_bytes(), first + plan.devices[0].bytes.cache / 16);
    assert_eq!(second.logits(&[1]).unwrap(), expected);
    drop(second);
    model.clear_cache();
    assert_eq!(model.gpu_bytes(), first);
}

#[test]
fn chats_share_a_system_message_even_when_they_start_in_one_frame() {
    let model = load(&shape(), &growing(0));
    let mut chats = ["a", "b", "c"].map(|name| {
        let mut chat = model.chat().unwrap();
        (chat.messages, chat.limit) = (vec![Message::system("x".repeat(300))], 2);
        chat.cache_salt = (name == "c").then(|| name.into());
        chat.send(Message::user(name.repeat(20))).unwrap();
        chat
    });
    while chats.iter().any(|chat| chat.is_writing()) {
        chats.iter_mut().for_each(|chat| _ = chat.poll(std::time::Duration::from_micros(300)).unwrap());
    }
    assert_eq!(chats.map(|chat| chat.summary().unwrap().reused_tokens), [0, 304, 0]);
}

#[test]
fn a_second_chat_on_recurrent_state_starts_after_the_system_message() {
    let model = load(&Shape { vocabulary: 333, ..Shape::small("qwen35") }, &growing(0));
    let reused = ["a", "b"].map(|name| {
        let mut chat = model.chat().unwrap();
        (chat.messages, chat.limit) = (vec![Message::system("x".repeat(300))], 1);
        chat.ask(name.repeat(200)).unwrap().for_each(|part| _ = part.unwrap());
        chat.summary().unwrap().reused_tokens
    });
    assert_eq!(reused, [0, 304]);
}

/// Eight requests of up to half a context each, four at a time, in the memory for little more than one context.
#[test]
fn under_scarce_memory_requests_get_the_text_of_fresh_sessions_and_every_page_comes_back() {
    for (family, advance) in
        [("llama", Scheduler::step as fn(&mut _) -> _), ("gemma3", in_frames), ("qwen35", Scheduler::step)]
    {
        let shape = Shape { vocabulary: 333, ..Shape::small(family) };
        let (options, ledger) = (growing(0), Arc::default());
        let ((first, more), roomy) = (sizes(&shape, &options), load(&shape, &options));
        let ram = first + more + more / 4;
        let model = load_within(ram, &ledger, &shape, &options);
        assert_eq!(model.plan().reserved_bytes(), first);
        let (random, mut scheduler) = (&mut ChaCha8Rng::seed_from_u64(1), Scheduler::new(&model, 4).unwrap());
        let prompts = Vec::from_iter((0..8).map(|own| {
            [topic(own % 2, random.random_range(1..9) * 256 - 20), topic(2 + own, random.random_range(1..30))].concat()
        }));
        prompts.iter().for_each(|prompt| _ = scheduler.submit(request(&model, prompt, 30)).unwrap());
        let summaries = finish(&mut scheduler, |scheduler| {
            assert!(promised(&ledger) <= ram);
            advance(scheduler)
        });
        for (summary, prompt) in summaries.iter().zip(&prompts) {
            assert_eq!(summary.written, alone(&roomy, prompt, 30), "{family}");
        }
        model.clear_cache();
        assert!(model.0.pools.usage().iter().all(|[used, owed, _]| used + owed == 0), "{family}");
        assert_eq!((promised(&ledger), model.cpu_bytes()), (first, first), "{family}");
    }
}

#[test]
fn two_models_take_turns_with_the_memory_for_one_context() {
    let (shape, options, ledger) = (Shape { layers: 4, ..shape() }, growing(0), Arc::default());
    let (first, more) = sizes(&shape, &options);
    let ram = 2 * first + more;
    let answer = |model: &Model, prompt: &[u32]| {
        let mut scheduler = Scheduler::new(model, 1).unwrap();
        scheduler.submit(request(model, prompt, 2)).unwrap();
        let step = |scheduler: &mut Scheduler| Some(scheduler.step()).filter(|_| promised(&ledger) <= ram).unwrap();
        finish(&mut scheduler, step).remove(0).written
    };
    let one = load_within(ram, &ledger, &shape, &options);
    let (long, expected) = (prompt(3000), answer(&one, &prompt(3000)));
    // What the first keeps for later requests costs the second no context.
    let other = load_within(ram, &ledger, &shape, &options);
    assert_eq!([&one, &other].map(|model| (model.plan().context, model.context_that_fits())), [(4096, 4096); 2]);
    std::thread::scope(|scope| {
        for model in [&other, &one] {
            scope.spawn(|| assert_eq!(answer(model, &long), expected));
        }
    });

    // A session keeps its pages, so a request that needs them is refused once nobody is working.
    let (mut session, mut scheduler) = (one.session().unwrap(), Scheduler::new(&other, 1).unwrap());
    session.feed(&long).unwrap();
    scheduler.submit(request(&other, &topic(1, 3000), 1)).unwrap();
    let event = std::iter::repeat_with(|| scheduler.step()).flatten().next().unwrap();
    assert!(
        matches!(event.kind, EventKind::Failed(Error::ContextFull { needed: 3000, context: 1024..3000 })),
        "{event:?}"
    );
    assert!(matches!(other.session().unwrap().feed(&long), Err(Error::DoesNotFit(_))));
}

#[test]
fn steady_requests_to_one_model_do_not_starve_another() {
    let (shape, options, ledger) = (Shape { layers: 4, ..shape() }, growing(0), Arc::default());
    let (first, more) = sizes(&shape, &options);
    let models = [(); 2].map(|()| load_within(2 * first + more, &ledger, &shape, &options));
    let [mut busy, mut other] = models.each_ref().map(|model| Scheduler::new(model, 8).unwrap());
    for round in 0..400 {
        // Six requests of a page each are always there, which is more than the model started with.
        while busy.running() + busy.waiting() < 6 {
            busy.submit(request(&models[0], &[7], 2 + round % 7 + busy.running())).unwrap();
        }
        busy.step();
        if round == 3 {
            other.submit(request(&models[1], &prompt(4000), 1)).unwrap();
        }
        other.step();
        if other.running() > 0 {
            return assert!(round > 3, "it had no need to wait");
        }
    }
    panic!("it never started");
}

#[test]
fn a_pool_that_is_growing_is_not_taken_for_another_programs_memory() {
    let free = Arc::new(AtomicU64::new(100));
    let (gauge, ceiling) = (free.clone(), Amounts::from_iter([(Memory::Ram, 100)]));
    let gauge = Box::new(move || Amounts::from_iter([(Memory::Ram, gauge.load(Ordering::Relaxed))]));
    let account =
        Arc::<Ledger>::default().open(Terms { ceiling, gpus: Vec::new(), gauge, margins: Amounts::default() });
    account.begin(&[60]);
    let is_overdrawn = |now_free: u64, visible: u64, is_changing| {
        free.store(now_free, Ordering::Relaxed);
        account.settle(&[60], &[visible], is_changing);
        account.is_overdrawn()
    };
    assert_eq!(
        [is_overdrawn(45, 10, true), is_overdrawn(40, 60, false), is_overdrawn(45, 10, false)],
        [false, false, true]
    );
}

#[test]
fn a_shared_budget_holds_for_all_its_models_and_is_free_again_without_them() {
    let (shape, mut options) = (shape(), Options { spill: false, ..options(1) });
    let each = crate::plan(file(&shape).header(), &options).unwrap().reserved_bytes();
    let budget = 5 * (each + Planner::new(file(&shape).header(), &options).unwrap().transfer_bytes) / 2;
    options.gpus = vec![testing::gpu().with_shared_budget(budget)];
    let models = [(); 2].map(|()| load(&shape, &options));
    let header = models[0].header();
    assert!(matches!(crate::plan(header, &options), Err(Error::DoesNotFit(_))));
    let sessions = Vec::from_iter(models.iter().cycle().map_while(|model| model.session().ok()).take(1000));
    assert!(sessions.len() < 1000 && models.iter().map(Model::gpu_bytes).sum::<u64>() <= budget);
    assert!(crate::plan_without(header, &options, &[models[0].plan().clone()], 1).is_ok());
}

#[test]
fn pages_on_disk_serve_the_same_file_on_the_same_devices_and_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let (path, text) = (folder.path().join("model.gguf"), prompt(300));
    let shape = Shape { vocabulary: 333, ..Shape::small("qwen35") };
    let run = |options: Options| {
        let options = Options { prompt_cache: Some((folder.path().join("prompts"), 1 << 30)), ..options };
        let model = Model::open(&path, &options).unwrap();
        let mut scheduler = Scheduler::new(&model, 1).unwrap();
        scheduler.submit(request(&model, &text, 6)).unwrap();
        let summary = finish(&mut scheduler, Scheduler::step).remove(0);
        while model.save_prompts().unwrap() {}
        assert_eq!(summary.written, alone(&model, &text, 6));
        summary.reused_tokens
    };
    std::fs::write(&path, testing::bytes(&shape, |_| (), |_, _| ())).unwrap();
    let (split, q8_0) =
        (Options { gpu_layers: Some(1), ..options(1) }, Options { cache_type: crate::CacheType::Q8_0, ..options(0) });
    for options in [options(0), split, q8_0] {
        assert_eq!([options.clone(), options].map(run), [0, 288]);
    }
    // Only the end of a tensor differs, which no sample sees.
    std::fs::write(
        &path,
        testing::bytes(&shape, |_| (), |_, bytes| bytes.iter_mut().rev().take(4).for_each(|byte| *byte = 0)),
    )
    .unwrap();
    assert_eq!(run(options(0)), 0);
}

#[test]
fn yarn_stretches_the_context_as_far_as_it_says() {
    let context = |factor: f32| {
        let keys = |keys: &mut onecopy_loader::gguf::Metadata| {
            keys.set("qwen2.context_length", 512_u32).set("qwen2.rope.scaling.type", "yarn");
            keys.set("qwen2.rope.scaling.factor", factor).set("qwen2.rope.scaling.original_context_length", 256_u32);
        };
        crate::plan(testing::altered(&shape(), keys, |_, _| ()).header(), &growing(0)).unwrap().context
    };
    assert_eq!([1.0, 2.0, 8.0].map(context), [512, 512, 2048]);
}
