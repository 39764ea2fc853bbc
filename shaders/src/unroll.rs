//! The indices and names that templates unroll their loops over, so that no template does arithmetic of its own.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use minijinja::value::{Object, Serde};
use minijinja::{Environment, Error, Value};
use serde::Serialize;

use crate::PackedMatrix;

/// One of a run of values that is held in an array of `vec4`. A template prints it as its index in the run, and finds
/// it at `array[element.vector][element.component]`.
#[derive(Debug, Clone, Copy)]
pub struct Element(pub u32);

impl Object for Element {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str()? {
            "vector" => Some((self.0 / 4).into()),
            "component" => Some((self.0 % 4).into()),
            _ => None,
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)
    }
}

/// One `vec4` of such an array, given by the run's indices that it holds. A template prints it as its index in the
/// array, and can ask for its `elements` and the `first` of them. The array's last may have fewer than four.
#[derive(Debug)]
struct Vector(Range<u32>);

impl Object for Vector {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        match key.as_str()? {
            "first" => Some(self.0.start.into()),
            "elements" => Some(elements(self.0.clone())),
            _ => None,
        }
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.start / 4)
    }
}

pub fn elements(indices: Range<u32>) -> Value {
    indices.map(Element).map(Value::from_object).collect()
}

/// The vectors that hold `count` elements.
pub fn vectors(count: u32) -> Value {
    (0..count).step_by(4).map(|first| Value::from_object(Vector(first..count.min(first + 4)))).collect()
}

/// One span of one row that a lane loads and dequantizes, as the macros of `common/dequantize.wgsl` take it.
#[derive(Clone, Serialize)]
pub struct SpanRead {
    /// The suffix of the variables that hold it, such as `unit_ID` and `span_ID`.
    pub id: String,
    /// Which of the lane's sums its products go to.
    pub stream: u32,
    pub matrix: PackedMatrix,
    /// A WGSL expression for the offset of the matrix.
    pub at: String,
    /// A WGSL expression for the row within the matrix.
    pub row: String,
    /// A WGSL expression for the unit within the row.
    pub unit: String,
    /// A WGSL expression for the span within the unit.
    pub index: String,
}

impl SpanRead {
    /// Reads the span whose number, counted from the row's start, is in the WGSL variable `span`.
    pub fn new(id: u32, stream: u32, matrix: PackedMatrix, row: &str, span: &str) -> Self {
        let unit_spans = matrix.format.unit_spans;
        let (unit, index) = (format!("{span} / {unit_spans}u"), format!("{span} % {unit_spans}u"));
        Self { id: id.to_string(), stream, matrix, at: format!("{}u", matrix.at), row: row.to_owned(), unit, index }
    }
}

/// Plain data as a template sees it.
pub fn value(data: impl Serialize) -> Value {
    Value::from(Serde(data))
}

/// Gives templates three kin of `range`: `elements(count)`, `vectors(count)` and `pairs(outer, inner)`.
pub fn add_functions(templates: &mut Environment<'_>) {
    templates.add_function("elements", |count: u32| elements(0..count));
    templates.add_function("vectors", vectors);
    templates.add_function("pairs", pairs);
}

/// Every pair, in the order of two nested loops.
fn pairs(outer: Value, inner: Value) -> Result<Value, Error> {
    let mut pairs = Vec::new();
    for first in outer.try_iter()? {
        pairs.extend(inner.try_iter()?.map(|second| Value::from(vec![first.clone(), second])));
    }
    Ok(Value::from(pairs))
}
