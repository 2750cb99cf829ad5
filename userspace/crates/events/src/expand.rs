//! Expands one metric's expression into a formula over events. Whatever the machine decides
//! is decided here, so a branch that is never taken costs no counter.

use std::collections::BTreeMap;

use cgmeter_model::{Formula, Op};

use super::catalog::MetricSource;
use super::compile::UserDefinitions;
use super::expr::{self, Expr, MAX_DEPTH, Query};
use super::pmu::Pmu;
use super::syntax::Spec;
use super::{Encoding, Event, Failure, NO_PMU, Resolver, Scope, builtin, cpuid, generic};

/// Metrics that each use the last one twice would otherwise double without end.
const MAX_OPERANDS: usize = 100_000;

/// The most metrics in the catalogues, and the most that can be asked for. perf's largest model
/// has under 400.
pub const MAX_METRICS: usize = 4_096;

/// The most operands of all the metrics that are listed or selected together.
const MAX_OPERANDS_IN_ALL: usize = 1_000_000;

/// Who wrote a formula, which decides what its names mean.
#[derive(Clone, Copy, PartialEq)]
pub enum FormulaOrigin<'a> {
    User,
    Builtin,
    Catalog(&'a MetricSource),
}

pub struct Expander<'a> {
    resolver: &'a Resolver,
    own: UserDefinitions<'a>,
    scope: Scope,
    pub events: Vec<Event>,
    /// The metrics being expanded, outermost first, and how deeply they nest in all.
    path: Vec<(String, FormulaOrigin<'a>)>,
    depth: usize,
    operands: usize,
    /// The built-in formulas that were used.
    pub text: Vec<String>,
    /// What each name has turned out to be, on each kind of core.
    resolved: BTreeMap<(String, Option<&'a str>), Event>,
}

impl<'a> Expander<'a> {
    pub fn new(resolver: &'a Resolver, own: UserDefinitions<'a>, scope: Scope) -> Self {
        let (events, path, text, resolved) = Default::default();
        Self { resolver, own, scope, events, path, depth: 0, operands: 0, text, resolved }
    }

    pub fn builtin(&mut self, name: &str) -> Result<Formula, Failure> {
        if let Some(formula) = builtin::metric(name).and_then(|metric| metric.formula) {
            return self.named(name, formula, FormulaOrigin::Builtin, None);
        }
        let (machine, name) = (&self.resolver.machine, name.to_lowercase());
        let (mut parts, mut failure) = (Vec::new(), Failure::Absent(NO_PMU.into()));
        for (kind, core) in machine.cores().enumerate() {
            let (events, text) = (self.events.len(), self.text.len());
            let part = match core.design.and_then(|design| design.formula(&name)) {
                Some(formula) => self.named(&name, formula, FormulaOrigin::Builtin, Some(core)),
                None => Err(Failure::Absent("cgmeter has no formula for it on this CPU".into())),
            };
            // Counts from different groups can take a share just past its bounds.
            let bounded = |share: Formula| {
                share.then(Op::Max, Formula::Number(0.0)).then(Op::Min, Formula::Number(1.0))
            };
            match part {
                Ok(part) => parts.push((kind, bounded(part))),
                Err(why) => {
                    failure = why;
                    self.events.truncate(events);
                    self.text.truncate(text);
                }
            }
        }
        match (parts.is_empty(), machine.is_hybrid()) {
            (true, _) => Err(failure),
            (false, true) => Ok(Formula::Blend(parts)),
            (false, false) => Ok(parts.remove(0).1),
        }
    }

    pub fn named(
        &mut self,
        name: &str,
        text: &str,
        author: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Formula, Failure> {
        if let Some(start) = self.path.iter().position(|(n, by)| n == name && *by == author) {
            return Err(Failure::Invalid(cycle(
                self.path[start..].iter().map(|(n, _)| n.as_str()),
            )));
        }
        let is_name = |name: &str| {
            self.resolver.is_event(name)
                || self.resolver.is_metric(name)
                || self.own.metric_source(name).is_some()
                || self.own.events.iter().any(|event| event.name == name)
                || ["duration_time", "cpu_time"].contains(&name)
        };
        let (expr, depth) =
            expr::parse(text, &is_name).map_err(|err| Failure::Invalid(err.to_string()))?;
        if self.depth + depth > MAX_DEPTH {
            return Err(Failure::Invalid(format!(
                "the expression is nested over {MAX_DEPTH} deep"
            )));
        }
        if author == FormulaOrigin::Builtin {
            let line =
                if self.path.is_empty() { text.to_owned() } else { format!("{name} = {text}") };
            let hybrid = core.filter(|_| self.resolver.machine.is_hybrid());
            let line = hybrid.map_or(line.clone(), |core| format!("{}: {line}", core.name));
            self.text.extend(Some(line).filter(|line| !self.text.contains(line)));
        }
        self.path.push((name.to_owned(), author));
        self.depth += depth + 1;
        let formula = self.expr(&expr, author, core);
        self.depth -= depth + 1;
        self.path.pop();
        formula
    }

    fn expr(
        &mut self,
        expr: &Expr,
        author: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Formula, Failure> {
        self.operands += 1;
        self.resolver.operands.update(|all| all + 1);
        self.resolver.check_operands()?;
        if self.operands > MAX_OPERANDS {
            return Err(Failure::Invalid(format!("it expands to over {MAX_OPERANDS} operands")));
        }
        let mut compile = |expr| self.expr(expr, author, core);
        match expr {
            Expr::Number(number) => Ok(Formula::Number(*number)),
            Expr::Chain(first, rest) => {
                let (mut first, mut steps) = (compile(first)?, Vec::new());
                for (op, operand) in rest {
                    match (&first, compile(operand)?) {
                        (Formula::Number(_), number @ Formula::Number(_)) if steps.is_empty() => {
                            first = first.then(*op, number);
                        }
                        (_, operand) => steps.push((*op, operand)),
                    }
                }
                Ok(if steps.is_empty() { first } else { Formula::Chain(Box::new(first), steps) })
            }
            Expr::If(parts) => match compile(&parts[0])? {
                Formula::Number(condition) if condition.is_nan() => Ok(Formula::UNDEFINED),
                Formula::Number(condition) => compile(&parts[if condition == 0.0 { 2 } else { 1 }]),
                condition => {
                    Ok(Formula::If(Box::new([condition, compile(&parts[1])?, compile(&parts[2])?])))
                }
            },
            Expr::Constant(name) => match self.resolver.machine.constant(name, self.scope, core) {
                Some(value) if !value.is_nan() => Ok(Formula::Number(value)),
                None if author == FormulaOrigin::User => {
                    Err(Failure::Invalid(format!("unknown constant `#{name}`")))
                }
                _ => Err(Failure::Absent(format!("it needs `#{name}`, which is not known here"))),
            },
            Expr::Query(query, name) => self.query(*query, name, author, core).map(Formula::Number),
            Expr::Name(name) => self.name(name, author, core),
        }
    }

    fn query(
        &mut self,
        query: Query,
        name: &str,
        author: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<f64, Failure> {
        let machine = &self.resolver.machine;
        Ok(match query {
            Query::SourceCount => self.resolve(name, author, core)?.counters.len() as f64,
            Query::IsCpu => {
                let id = core.map_or(&machine.cpuid, |core| &core.cpuid);
                id.as_ref().is_some_and(|id| cpuid::matches(name, id) == Ok(true)).into()
            }
            Query::HasEvent => {
                // A driver that publishes its generic events leaves out those that it lacks.
                let left_out = |event: &Event| {
                    event
                        .counters
                        .iter()
                        .all(|counter| counter.encoding.pmu_type == generic::HARDWARE)
                        && event.generic != Some(Encoding::CYCLES)
                        && machine.cores().all(|core| core.events.contains_key("cpu-cycles"))
                };
                let event = Spec::parse(name)
                    .ok()
                    .and_then(|spec| self.resolver.event_on(&spec, core).ok());
                event.is_some_and(|event| !left_out(&event)).into()
            }
        })
    }

    fn name(
        &mut self,
        name: &str,
        author: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Formula, Failure> {
        let resolver = self.resolver;
        match author {
            _ if name.eq_ignore_ascii_case("duration_time") => return Ok(Formula::IntervalSeconds),
            _ if name.eq_ignore_ascii_case("cpu_time") && self.scope == Scope::Cpu => {
                return Ok(Formula::CpuSeconds);
            }
            FormulaOrigin::Builtin => {
                if let Some(formula) = core.and_then(|core| core.design?.formula(name)) {
                    return self.named(name, formula, author, core);
                }
            }
            FormulaOrigin::Catalog(from) => {
                if let Some(source) = resolver.metric_meant(from, name) {
                    let core = resolver.core_of(source).or(core);
                    return self.named(
                        &source.name,
                        &source.expression,
                        FormulaOrigin::Catalog(source),
                        core,
                    );
                }
            }
            FormulaOrigin::User => {
                if let Some(formula) = self.metric_for_user(name) {
                    return formula;
                }
            }
        }
        // perf samples a retirement latency only on request, and otherwise takes the table's.
        if let Some(event) = name.strip_suffix('R').filter(|rest| rest.ends_with([':', '/'])) {
            let event = event.trim_end_matches([':', '/']).rsplit('/').next().unwrap_or_default();
            let mut cores =
                resolver.machine.cores().filter(|pmu| core.is_none_or(|c| c.name == pmu.name));
            let latency = cores.find_map(|pmu| resolver.definition(pmu, event)?.latency);
            let unknown =
                || Failure::Absent("it needs a retirement latency, which takes sampling".into());
            return latency.map(Formula::Number).ok_or_else(unknown);
        }
        let event = self.resolve(name, author, core)?;
        // perf's formulas are written for raw counts. A user sees the scaled ones.
        let scale = if author == FormulaOrigin::User { event.scale } else { 1.0 };
        let known = self.events.iter().position(|known| known.counts_like(&event));
        self.events.extend(known.is_none().then_some(event));
        Ok(Formula::Count(known.unwrap_or(self.events.len() - 1)).scaled(scale))
    }

    /// The user's other metrics come before events, and the tables' metrics after.
    fn metric_for_user(&mut self, name: &str) -> Option<Result<Formula, Failure>> {
        let resolver = self.resolver;
        let is_event = resolver.is_event(name) || self.own.events.iter().any(|e| e.name == name);
        let is_itself = self.path.last().is_some_and(|(current, _)| current == name);
        let own = self.own.metric_source(name);
        if let Some(source) = own.filter(|_| !(is_itself && is_event)) {
            return Some(self.named(name, &source.expression, FormulaOrigin::User, None));
        }
        if is_event {
            return None;
        }
        let metric_sources = resolver.metric_sources(name);
        match builtin::metric(name).map(|_| self.builtin(name)) {
            Some(built) if built.is_ok() || metric_sources.is_empty() => return Some(built),
            _ => {}
        }
        match metric_sources[..] {
            [] => None,
            [source] => {
                let core = resolver.core_of(source);
                let formula = self.named(
                    &source.name,
                    &source.expression,
                    FormulaOrigin::Catalog(source),
                    core,
                );
                Some(formula.map(|formula| formula.scaled(source.scale.unwrap_or(1.0))))
            }
            _ => Some(Err(Failure::Invalid(format!("`{name}` differs for each kind of core")))),
        }
    }

    fn resolve(
        &mut self,
        name: &str,
        author: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Event, Failure> {
        let (resolver, key) =
            (self.resolver, (name.to_owned(), core.map(|core| core.name.as_str())));
        let selected = self.own.events.iter().filter(|event| event.unavailable.is_none());
        let selected =
            selected.filter(|_| author == FormulaOrigin::User).find(|event| event.name == name);
        if let Some(event) = selected.or(self.resolved.get(&key)) {
            return Ok(event.clone());
        }
        let spec = Spec::parse(name).map_err(|err| Failure::Invalid(err.to_string()));
        let event = spec.and_then(|spec| resolver.event_on(&spec, core)).map_err(|failure| {
            let is_pmu = resolver.machine.pmus.iter().any(|pmu| pmu.answers_to(name));
            let why = match (author, failure) {
                (FormulaOrigin::User, Failure::Unknown(_)) if is_pmu => {
                    return Failure::Invalid(format!("`/` divides here, so write `{name}@event@`"));
                }
                (FormulaOrigin::User, failure) => match resolver.explain(failure) {
                    Failure::Absent(why) => why,
                    mistake => return mistake,
                },
                (_, Failure::Unknown(name)) => {
                    resolver.why_absent(&name).unwrap_or("this CPU lacks it".into())
                }
                (_, failure) => failure.to_string(),
            };
            Failure::Absent(format!("it needs `{name}`, and {why}"))
        })?;
        Ok(self.resolved.entry(key).or_insert(event).clone())
    }
}

impl Resolver {
    pub(super) fn check_operands(&self) -> Result<(), Failure> {
        match self.operands.get() <= MAX_OPERANDS_IN_ALL {
            true => Ok(()),
            false => Err(Failure::Invalid(format!(
                "together the metrics expand to more than the limit of {MAX_OPERANDS_IN_ALL} operands"
            ))),
        }
    }
}

fn cycle<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.collect();
    format!("`{0}` is defined in a cycle: {1} -> {0}", names[0], names.join(" -> "))
}
