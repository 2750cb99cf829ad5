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

/// The most operands of one metric. Without a limit, a chain of metrics that each use the one
/// before twice would grow exponentially.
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
    /// The events that the formula needs. Its counts are positions in this list.
    pub events: Vec<Event>,
    /// The metrics being expanded, outermost first.
    path: Vec<(String, FormulaOrigin<'a>)>,
    /// How deeply the expressions of those metrics nest, all together.
    depth: usize,
    operands: usize,
    /// The text of each built-in formula that was used, to show to the user.
    pub builtin_formulas: Vec<String>,
    /// The event that each name has resolved to, on each kind of core.
    resolved: BTreeMap<(String, Option<&'a str>), Event>,
}

impl<'a> Expander<'a> {
    pub fn new(resolver: &'a Resolver, own: UserDefinitions<'a>, scope: Scope) -> Self {
        Self {
            resolver,
            own,
            scope,
            events: Vec::new(),
            path: Vec::new(),
            depth: 0,
            operands: 0,
            builtin_formulas: Vec::new(),
            resolved: BTreeMap::new(),
        }
    }

    /// Expands a built-in metric. A top-down metric has a formula for each kind of core, and on a
    /// hybrid CPU those are blended.
    pub fn builtin(&mut self, name: &str) -> Result<Formula, Failure> {
        if let Some(formula) = builtin::metric(name).and_then(|metric| metric.formula) {
            return self.named(name, formula, FormulaOrigin::Builtin, None);
        }
        let machine = &self.resolver.machine;
        let name = name.to_lowercase();
        let mut parts = Vec::new();
        let mut failure = Failure::Absent(NO_PMU.into());
        for (kind, core) in machine.cores().enumerate() {
            let events_before = self.events.len();
            let formulas_before = self.builtin_formulas.len();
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
                    self.events.truncate(events_before);
                    self.builtin_formulas.truncate(formulas_before);
                }
            }
        }
        if parts.is_empty() {
            Err(failure)
        } else if machine.is_hybrid() {
            Ok(Formula::Blend(parts))
        } else {
            Ok(parts.remove(0).1)
        }
    }

    /// Expands `text`, the expression of the metric `name`.
    pub fn named(
        &mut self,
        name: &str,
        text: &str,
        origin: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Formula, Failure> {
        let is_this_metric = |(outer, by): &(String, _)| outer == name && *by == origin;
        if let Some(start) = self.path.iter().position(is_this_metric) {
            let names = self.path[start..].iter().map(|(name, _)| name.as_str());
            return Err(Failure::Invalid(describe_cycle(names)));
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
        if origin == FormulaOrigin::Builtin {
            self.record_builtin_formula(name, text, core);
        }
        self.path.push((name.to_owned(), origin));
        self.depth += depth + 1;
        let formula = self.expr(&expr, origin, core);
        self.depth -= depth + 1;
        self.path.pop();
        formula
    }

    fn record_builtin_formula(&mut self, name: &str, text: &str, core: Option<&Pmu>) {
        let is_outermost = self.path.is_empty();
        let mut line = if is_outermost { text.to_owned() } else { format!("{name} = {text}") };
        if let Some(core) = core
            && self.resolver.machine.is_hybrid()
        {
            line = format!("{}: {line}", core.name);
        }
        if !self.builtin_formulas.contains(&line) {
            self.builtin_formulas.push(line);
        }
    }

    fn expr(
        &mut self,
        expr: &Expr,
        origin: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Formula, Failure> {
        self.operands += 1;
        self.resolver.operands.update(|all| all + 1);
        self.resolver.check_operands()?;
        if self.operands > MAX_OPERANDS {
            return Err(Failure::Invalid(format!("it expands to over {MAX_OPERANDS} operands")));
        }
        let mut compile = |expr| self.expr(expr, origin, core);
        match expr {
            Expr::Number(number) => Ok(Formula::Number(*number)),
            Expr::Chain(first, rest) => {
                let mut first = compile(first)?;
                let mut steps = Vec::new();
                // Constants at the start of the chain are folded into one.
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
            Expr::If(parts) => {
                let [condition, if_true, if_false] = &**parts;
                match compile(condition)? {
                    Formula::Number(condition) if condition.is_nan() => Ok(Formula::UNDEFINED),
                    Formula::Number(condition) => {
                        compile(if condition == 0.0 { if_false } else { if_true })
                    }
                    condition => {
                        let parts = [condition, compile(if_true)?, compile(if_false)?];
                        Ok(Formula::If(Box::new(parts)))
                    }
                }
            }
            Expr::Constant(name) => match self.resolver.machine.constant(name, self.scope, core) {
                Some(value) if !value.is_nan() => Ok(Formula::Number(value)),
                None if origin == FormulaOrigin::User => {
                    Err(Failure::Invalid(format!("unknown constant `#{name}`")))
                }
                _ => Err(Failure::Absent(format!("it needs `#{name}`, which is not known here"))),
            },
            Expr::Query(query, name) => self.query(*query, name, origin, core).map(Formula::Number),
            Expr::Name(name) => self.name(name, origin, core),
        }
    }

    fn query(
        &mut self,
        query: Query,
        name: &str,
        origin: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<f64, Failure> {
        let machine = &self.resolver.machine;
        Ok(match query {
            Query::SourceCount => self.resolve(name, origin, core)?.counters.len() as f64,
            Query::IsCpu => {
                let id = core.map_or(&machine.cpuid, |core| &core.cpuid);
                id.as_ref().is_some_and(|id| cpuid::matches(name, id) == Ok(true)).into()
            }
            Query::HasEvent => self.has_event(name, core).into(),
        })
    }

    fn has_event(&self, name: &str, core: Option<&Pmu>) -> bool {
        let Ok(spec) = Spec::parse(name) else { return false };
        let Ok(event) = self.resolver.event_on(&spec, core) else { return false };
        // A driver that publishes its generic events in sysfs leaves out those that it lacks. Such
        // a name still resolves, but only to the generic encoding.
        let has_only_generic_encoding =
            event.counters.iter().all(|counter| counter.encoding.pmu_type == generic::HARDWARE);
        let publishes_generic_events =
            self.resolver.machine.cores().all(|core| core.events.contains_key("cpu-cycles"));
        let is_left_out = has_only_generic_encoding
            && publishes_generic_events
            && event.generic != Some(Encoding::CYCLES);
        !is_left_out
    }

    /// Expands a name in an expression: a time, another metric, a latency or an event.
    fn name(
        &mut self,
        name: &str,
        origin: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Formula, Failure> {
        let resolver = self.resolver;
        match origin {
            _ if name.eq_ignore_ascii_case("duration_time") => return Ok(Formula::IntervalSeconds),
            _ if name.eq_ignore_ascii_case("cpu_time") && self.scope == Scope::Cpu => {
                return Ok(Formula::CpuSeconds);
            }
            FormulaOrigin::Builtin => {
                if let Some(formula) = core.and_then(|core| core.design?.formula(name)) {
                    return self.named(name, formula, origin, core);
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
        if let Some(event) = name.strip_suffix('R')
            && event.ends_with([':', '/'])
        {
            return self.retirement_latency(event, core);
        }
        let event = self.resolve(name, origin, core)?;
        // perf's formulas are written for raw counts. A user sees the scaled ones.
        let scale = if origin == FormulaOrigin::User { event.scale } else { 1.0 };
        let position = match self.events.iter().position(|known| known.counts_like(&event)) {
            Some(position) => position,
            None => {
                self.events.push(event);
                self.events.len() - 1
            }
        };
        Ok(Formula::Count(position).scaled(scale))
    }

    /// The value of `event:R`. Like perf when it is not asked to sample, this takes the table's
    /// mean.
    fn retirement_latency(&self, event: &str, core: Option<&Pmu>) -> Result<Formula, Failure> {
        let event = event.trim_end_matches([':', '/']).rsplit('/').next().unwrap_or_default();
        let is_wanted = |pmu: &&Pmu| core.is_none_or(|core| core.name == pmu.name);
        let mut cores = self.resolver.machine.cores().filter(is_wanted);
        match cores.find_map(|pmu| self.resolver.definition(pmu, event)?.latency) {
            Some(latency) => Ok(Formula::Number(latency)),
            None => {
                Err(Failure::Absent("it needs a retirement latency, which takes sampling".into()))
            }
        }
    }

    /// Expands a name in the user's expression, if it means a metric. The user's other metrics take
    /// precedence over events, and events over built-in and catalogue metrics.
    fn metric_for_user(&mut self, name: &str) -> Option<Result<Formula, Failure>> {
        let resolver = self.resolver;
        let is_event =
            resolver.is_event(name) || self.own.events.iter().any(|event| event.name == name);
        let is_itself = self.path.last().is_some_and(|(current, _)| current == name);
        // In `cs=cs * 2`, the second `cs` is the event.
        let means_event = is_itself && is_event;
        if !means_event && let Some(source) = self.own.metric_source(name) {
            return Some(self.named(name, &source.expression, FormulaOrigin::User, None));
        }
        if is_event {
            return None;
        }
        let metric_sources = resolver.metric_sources(name);
        if builtin::metric(name).is_some() {
            let built = self.builtin(name);
            if built.is_ok() || metric_sources.is_empty() {
                return Some(built);
            }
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
        origin: FormulaOrigin<'a>,
        core: Option<&'a Pmu>,
    ) -> Result<Event, Failure> {
        // The user's expressions can name an event of `-e` by its `name=`.
        let is_selected = |event: &&Event| event.unavailable.is_none() && event.name == name;
        if origin == FormulaOrigin::User
            && let Some(event) = self.own.events.iter().find(is_selected)
        {
            return Ok(event.clone());
        }
        let key = (name.to_owned(), core.map(|core| core.name.as_str()));
        if let Some(event) = self.resolved.get(&key) {
            return Ok(event.clone());
        }
        let event = Spec::parse(name)
            .map_err(|err| Failure::Invalid(err.to_string()))
            .and_then(|spec| self.resolver.event_on(&spec, core))
            .map_err(|failure| self.explain(failure, name, origin))?;
        Ok(self.resolved.entry(key).or_insert(event).clone())
    }

    /// What it means for the metric that the event `name` did not resolve. Only the user's own
    /// expression can be a mistake. Any other metric is just unavailable here.
    fn explain(&self, failure: Failure, name: &str, origin: FormulaOrigin<'a>) -> Failure {
        let resolver = self.resolver;
        let is_pmu = resolver.machine.pmus.iter().any(|pmu| pmu.answers_to(name));
        let why = match (origin, failure) {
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
    }
}

impl Resolver {
    /// Fails if the metrics of the present listing or selection have grown too large together.
    pub(super) fn check_operands(&self) -> Result<(), Failure> {
        if self.operands.get() > MAX_OPERANDS_IN_ALL {
            return Err(Failure::Invalid(format!(
                "together the metrics expand to more than the limit of {MAX_OPERANDS_IN_ALL} operands"
            )));
        }
        Ok(())
    }
}

fn describe_cycle<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.collect();
    format!("`{0}` is defined in a cycle: {1} -> {0}", names[0], names.join(" -> "))
}
