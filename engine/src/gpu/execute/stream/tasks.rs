//! Cuts a step's list of commands wherever something must go up to the GPU, or come back from it.

use std::collections::VecDeque;

use onecopy_shaders::Grouping;

use super::parcel::Parcel;
use super::visits::{Visit, Visits};
use crate::gpu::device::memory::Allocation;
use crate::gpu::execute::executor::Executor;
use crate::gpu::lower::launch::Resource;
use crate::gpu::queue::command::{Command, CommandList};
use crate::gpu::queue::recorder::ListNumber;

/// A step with streamed stages, on its way into the queue.
#[derive(Default)]
pub struct Stream {
    pub(super) tasks: VecDeque<Task>,
    /// What is on its way back, oldest first, each with its readback buffer and the list that fills that.
    pub(super) returning: VecDeque<(Fetch, Allocation, ListNumber)>,
    /// For each expert of the present stage, whether any token has chosen it.
    pub(super) chosen: Vec<bool>,
    /// The last list that has been queued.
    pub last: ListNumber,
}

pub(super) enum Task {
    Queue(CommandList),
    /// Puts a pack in the window. Of a pack of experts, only the chosen ones go.
    Load {
        stage: usize,
        pack: usize,
        has_experts: bool,
    },
    /// Uploads these, a staging buffer at a time.
    Send {
        stage: usize,
        parcels: VecDeque<Parcel>,
    },
    Fetch(Fetch),
}

#[derive(Clone, Copy)]
pub(super) enum Fetch {
    Page { stage: usize, visit: Visit },
    Choices { experts: usize, count: usize },
}

impl Stream {
    /// One that is done, since its only list has been queued.
    pub fn after(last: ListNumber) -> Self {
        Self { last, ..Self::default() }
    }

    /// Whether all its commands are queued, and all its pages are home again.
    pub fn is_done(&self) -> bool {
        self.tasks.is_empty() && self.returning.is_empty()
    }

    fn push(&mut self, command: Command) {
        match self.tasks.back_mut() {
            Some(Task::Queue(list)) => list.commands.push(command),
            _ => {
                self.tasks.push_back(Task::Queue(CommandList { opening: None, commands: vec![command], closing: None }))
            }
        }
    }
}

impl Executor {
    /// The stream for a `list` that runs on `rows` tokens. Only the pages in `visits` are moved.
    pub(in crate::gpu) fn stream_of(&self, list: CommandList, rows: usize, visits: &Visits) -> Stream {
        let (mut stream, CommandList { opening, commands, closing }) = (Stream::default(), list);
        stream.tasks.push_back(Task::Queue(CommandList { opening, commands: Vec::new(), closing: None }));
        let visits_of = |stage: usize| {
            let own = self.ring.pools.get(&stage).and_then(|pool| visits.get(&pool.layout.keeping));
            own.into_iter().flatten().copied()
        };
        let returns = |stage: usize| {
            visits_of(stage)
                .filter(|visit| visit.comes_back)
                .map(move |visit| Task::Fetch(Fetch::Page { stage, visit }))
        };
        // The stage and the pack that are in the window, and the stage whose choices have been fetched.
        let (mut loaded, mut routed) = (None, None);
        for command in commands {
            if let Some((stage, pack)) = self.streamed_pack(&command).filter(|&pack| Some(pack) != loaded) {
                let before = loaded.replace((stage, pack)).map(|(stage, _)| stage);
                if before != Some(stage) {
                    stream.tasks.extend(before.into_iter().flat_map(returns));
                    let pages = visits_of(stage).filter(|visit| visit.goes_up);
                    let parcels = VecDeque::from_iter(pages.map(|visit| Parcel::page(&self.ring.pools[&stage], visit)));
                    stream.tasks.extend((!parcels.is_empty()).then_some(Task::Send { stage, parcels }));
                }
                let grouping = command.dispatch.launch.grouping.filter(|grouping| !grouping.is_by_head);
                if let Some(Grouping { experts, used, .. }) = grouping.filter(|_| routed.replace(stage) != Some(stage))
                {
                    let (experts, count) = (experts as usize, rows * used as usize);
                    stream.tasks.push_back(Task::Fetch(Fetch::Choices { experts, count }));
                }
                stream.tasks.push_back(Task::Load { stage, pack, has_experts: grouping.is_some() });
            }
            stream.push(command);
        }
        stream.tasks.extend(loaded.into_iter().flat_map(|(stage, _)| returns(stage)));
        stream.tasks.push_back(Task::Queue(CommandList { opening: None, commands: Vec::new(), closing }));
        stream
    }

    /// The stage and the pack that a command reads from the window, if any.
    pub(super) fn streamed_pack(&self, command: &Command) -> Option<(usize, usize)> {
        command.dispatch.launch.resources.iter().find_map(|resource| match *resource {
            Resource::Pack { stage, pack } if self.resident.stages[&stage].is_streamed() => Some((stage, pack)),
            _ => None,
        })
    }
}
