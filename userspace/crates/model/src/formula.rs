//! A derived metric, with its names resolved to positions among the events, and its arithmetic.
//! NaN stands for "undefined" throughout, and every operation passes it on.

use serde::{Deserialize, Serialize};

use super::{Scope, Usage, seconds};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DerivedMetric {
    pub name: String,
    pub unit: String,
    pub description: String,
    /// As its author wrote it.
    pub formula: String,
    pub scope: Scope,
    /// Why it never has a value on this machine, if it cannot.
    pub unavailable: Option<String>,
    pub value: Formula,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Formula {
    Number(f64),
    Count(usize),
    IntervalSeconds,
    CpuSeconds,
    Chain(Box<Formula>, Vec<(Op, Formula)>),
    /// The condition, then the two values.
    If(Box<[Formula; 3]>),
    /// A value for each kind of core, weighted by the counted time of that kind's clock.
    Blend(Vec<(usize, Formula)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    Or,
    Xor,
    And,
    Less,
    Greater,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Min,
    Max,
    /// Division that gives 0 for a divisor of 0.
    Ratio,
}

impl DerivedMetric {
    /// The value for estimates that span `span_ns`. `None` if an event that it needs was not
    /// counted, or the value is undefined.
    pub fn of(&self, usage: &Usage, span_ns: u64) -> Option<f64> {
        Some(self.value.evaluate(usage, span_ns)).filter(|value| value.is_finite())
    }
}

impl Formula {
    pub const UNDEFINED: Self = Self::Number(f64::NAN);

    /// `self op other`, worked out now if both are numbers.
    pub fn then(self, op: Op, other: Self) -> Self {
        match (self, other) {
            (Self::Number(left), Self::Number(right)) => Self::Number(apply(left, op, right)),
            (left, right) => Self::Chain(Box::new(left), vec![(op, right)]),
        }
    }

    pub fn scaled(self, scale: f64) -> Self {
        if scale == 1.0 { self } else { self.then(Op::Multiply, Self::Number(scale)) }
    }

    pub fn parts(&mut self) -> Vec<&mut Self> {
        match self {
            Self::Chain(first, rest) => {
                [&mut **first].into_iter().chain(rest.iter_mut().map(|(_, part)| part)).collect()
            }
            Self::If(parts) => parts.iter_mut().collect(),
            Self::Blend(parts) => parts.iter_mut().map(|(_, part)| part).collect(),
            _ => Vec::new(),
        }
    }

    /// Visits every node, this one first.
    pub fn visit(&mut self, visit: &mut dyn FnMut(&mut Self)) {
        visit(self);
        self.parts().into_iter().for_each(|part| part.visit(visit));
    }

    pub fn renumber(&mut self, new: &mut dyn FnMut(usize) -> usize) {
        self.visit(&mut |node| {
            if let Self::Count(column) = node {
                *column = new(*column);
            }
        });
    }

    fn evaluate(&self, usage: &Usage, span_ns: u64) -> f64 {
        let (counted, evaluate) =
            (|at| usage.event(at), |part: &Self| part.evaluate(usage, span_ns));
        match self {
            Self::Number(number) => *number,
            Self::Count(column) => counted(*column).map_or(f64::NAN, |totals| totals.count as f64),
            Self::IntervalSeconds => seconds(span_ns),
            Self::CpuSeconds => seconds(usage.charged_ns),
            Self::Chain(first, rest) => {
                let step = |left, (op, right): &(Op, Self)| apply(left, *op, evaluate(right));
                rest.iter().fold(evaluate(first), step)
            }
            Self::If(parts) => match evaluate(&parts[0]) {
                condition if condition.is_nan() => f64::NAN,
                0.0 => evaluate(&parts[2]),
                _ => evaluate(&parts[1]),
            },
            Self::Blend(parts) => {
                let (mut sum, mut weights) = (0.0, 0.0);
                for (clock, part) in parts {
                    let value = evaluate(part);
                    if let Some(clock) = counted(*clock).filter(|_| !value.is_nan()) {
                        sum += value * clock.counted_ns as f64;
                        weights += clock.counted_ns as f64;
                    }
                }
                sum / weights
            }
        }
    }
}

fn apply(left: f64, op: Op, right: f64) -> f64 {
    let (a, b) = (left != 0.0, right != 0.0);
    match op {
        _ if left.is_nan() || right.is_nan() => f64::NAN,
        Op::Or => (a || b).into(),
        Op::Xor => (a != b).into(),
        Op::And => (a && b).into(),
        Op::Less => (left < right).into(),
        Op::Greater => (left > right).into(),
        Op::Add => left + right,
        Op::Subtract => left - right,
        Op::Multiply => left * right,
        Op::Divide | Op::Ratio if b => left / right,
        Op::Divide => f64::NAN,
        Op::Ratio => 0.0,
        Op::Remainder => left.trunc() % right.trunc(),
        Op::Min => left.min(right),
        Op::Max => left.max(right),
    }
}
