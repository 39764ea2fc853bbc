//! Lowers a stage of a program to a list of dispatches. All of it is pure, and none of it knows wgpu.
//!
//! 1. [`fuse`] joins the stage's ops into the few [`fused`] ops that kernels exist for.
//! 2. [`layout`] splits those to fit the bindings of a device's [`profile`], and sizes weights, pages and scratch.
//! 3. [`launch`] lists the kernels and their buffers, in the given [`styles`], shaped by [`choose`] and [`tiles`].
//! 4. For one batch, [`work`] lists what the kernels that keep state are to do, with attention's [`splits`], and
//!    [`workload`] gives each launch's grid and cost.
//!
//! The planner takes its figures from the same layouts, so they cannot drift from what is allocated.

pub mod choose;
pub mod fuse;
pub mod fused;
pub mod launch;
pub mod layout;
pub mod pack;
pub mod profile;
pub mod splits;
pub mod styles;
pub mod tiles;
pub mod work;
pub mod workload;
