//! Checks a parsed template, and makes it pay for its work and print as Ollama's values do.

use std::collections::HashSet;

use gotmpl::parse::{CommandNode, Expr, ListNode, Node, PipeNode, Pos};
use gotmpl::{Result, TemplateError};

use super::functions::{self, LEN_FROM, PAY, SHOW, SHOW_TYPE};
use crate::template::shield::Rewrite;

/// One call's work is paid for only once it has returned, and grows with its arguments.
const MAX_ARGUMENTS: usize = 64;

/// What a template's source mentions.
#[derive(Clone, Default)]
pub struct Names {
    pub fields: HashSet<String>,
    pub strings: HashSet<String>,
}

/// A place in a tree. What is within it is visited first.
enum Place<'a> {
    Node(&'a mut Node),
    Pipe(&'a mut PipeNode),
    Expr(&'a mut Expr),
}

type Visit<'a> = dyn FnMut(Place) -> Result<()> + 'a;

pub fn prepare(tree: &mut ListNode, names: &mut Names) -> Result<()> {
    let refuse = |why: String| Err(TemplateError::Exec(why));
    walk(tree, &mut |place| {
        match place {
            Place::Expr(Expr::Field(_, fields) | Expr::Variable(_, _, fields) | Expr::Chain(_, _, fields)) => {
                names.fields.extend(fields.iter().map(|field| field.to_string()));
            }
            Place::Expr(Expr::String(_, text)) => drop(names.strings.insert(text.to_string())),
            Place::Expr(Expr::Identifier(_, name)) if !functions::exists(name) => {
                return refuse(format!("there is no function {name}"));
            }
            Place::Pipe(pipe) if pipe.commands.iter().any(|command| command.args.len() > MAX_ARGUMENTS) => {
                return refuse(format!("a call has more than {MAX_ARGUMENTS} arguments"));
            }
            Place::Pipe(pipe) => {
                pipe.commands.first_mut().into_iter().for_each(count_without_slicing);
                let paid = |command| [command, call(PAY, pipe.pos)];
                pipe.commands = std::mem::take(&mut pipe.commands).into_iter().flat_map(paid).collect();
            }
            Place::Node(Node::Action(action)) if action.pipe.decl.is_empty() => {
                let show = if is_type(&action.pipe) { SHOW_TYPE } else { SHOW };
                action.pipe.commands.push(call(show, action.pos));
            }
            // Ollama refuses it too. It would be the one step that pays nothing.
            Place::Node(Node::Template(call)) if call.pipe.is_none() => {
                return refuse(format!("the template {:?} is called with no value", call.name));
            }
            _ => {}
        }
        Ok(())
    })
}

fn call(function: &'static str, pos: Pos) -> CommandNode {
    CommandNode { pos, args: vec![Expr::Identifier(pos, function.into())] }
}

/// Most templates find the last message by `len (slice $.Messages $i)`. A slice is a copy, which would make them quadratic.
fn count_without_slicing(command: &mut CommandNode) {
    let [Expr::Identifier(_, outer), Expr::Pipe(_, pipe)] = &command.args[..] else { return };
    let ([slicing, _payment], []) = (&pipe.commands[..], &pipe.decl[..]) else { return };
    let [Expr::Identifier(pos, inner), list, start] = &slicing.args[..] else { return };
    if outer == "len" && inner == "slice" {
        command.args = vec![Expr::Identifier(*pos, LEN_FROM.into()), list.clone(), start.clone()];
    }
}

/// Whether it is just the `Type` of something, and the payment for that.
fn is_type(pipe: &PipeNode) -> bool {
    let [field, _] = &pipe.commands[..] else { return false };
    let [Expr::Field(_, fields) | Expr::Variable(_, _, fields)] = &field.args[..] else { return false };
    fields.last().is_some_and(|name| name == "Type")
}

/// A copy of `tree` in which `rewrite` has replaced texts and strings.
pub fn rewritten(tree: &ListNode, rewrite: &Rewrite) -> ListNode {
    let mut tree = tree.clone();
    let mut visit = |place: Place| {
        let text = match place {
            Place::Node(Node::Text(node)) => &mut node.text,
            Place::Expr(Expr::String(_, text)) => text,
            _ => return Ok(()),
        };
        rewrite(text).into_iter().for_each(|new| *text = new.into());
        Ok(())
    };
    walk(&mut tree, &mut visit).expect("the visit never fails");
    tree
}

fn walk(list: &mut ListNode, visit: &mut Visit) -> Result<()> {
    for node in &mut list.nodes {
        match node {
            Node::List(list) => walk(list, visit)?,
            Node::Define(defined) => walk(&mut defined.body, visit)?,
            Node::Action(action) => walk_pipe(&mut action.pipe, visit)?,
            Node::Template(call) => call.pipe.iter_mut().try_for_each(|pipe| walk_pipe(pipe, visit))?,
            Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                walk_pipe(&mut branch.pipe, visit)?;
                walk(&mut branch.body, visit)?;
                branch.else_body.iter_mut().try_for_each(|body| walk(body, visit))?;
            }
            Node::Text(_) | Node::Break(_) | Node::Continue(_) => {}
        }
        visit(Place::Node(node))?;
    }
    Ok(())
}

fn walk_pipe(pipe: &mut PipeNode, visit: &mut Visit) -> Result<()> {
    pipe.commands.iter_mut().flat_map(|command| &mut command.args).try_for_each(|expr| walk_expr(expr, visit))?;
    visit(Place::Pipe(pipe))
}

fn walk_expr(expr: &mut Expr, visit: &mut Visit) -> Result<()> {
    match expr {
        Expr::Pipe(_, pipe) => walk_pipe(pipe, visit)?,
        Expr::Chain(_, inner, _) => walk_expr(inner, visit)?,
        _ => {}
    }
    visit(Place::Expr(expr))
}
