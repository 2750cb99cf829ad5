//! Finds what a metric's name means: the user's own, a built-in one, or a catalogue's.

use cgmeter_model::Formula;

use super::catalog::MetricSource;
use super::expand::{Expander, FormulaOrigin};
use super::pmu::Pmu;
use super::resolve::{raw, suggest};
use super::syntax::Spec;
use super::{Event, Failure, Metric, Resolver, Scope, builtin, generic};

/// A metric whose columns are positions in its own list of events.
pub struct Compiled {
    pub metric: Metric,
    pub events: Vec<Event>,
}

/// What the user's expressions can name besides the tables' events and metrics.
#[derive(Clone, Copy, Default)]
pub struct UserDefinitions<'a> {
    /// In the order of their names.
    pub metric_sources: &'a [MetricSource],
    pub events: &'a [Event],
}

impl<'a> UserDefinitions<'a> {
    pub fn metric_source(self, name: &str) -> Option<&'a MetricSource> {
        let at = self.metric_sources.binary_search_by(|source| source.name.as_str().cmp(name));
        Some(&self.metric_sources[at.ok()?])
    }
}

impl Resolver {
    /// The metrics that `name` means: one, one for each kind of core, or a catalogue's group.
    pub(super) fn metrics(
        &self,
        name: &str,
        own: UserDefinitions<'_>,
    ) -> Result<Vec<Compiled>, Failure> {
        if let Some(source) = own.metric_source(name) {
            return Ok(vec![self.compile(source, FormulaOrigin::User, own)?]);
        }
        let metric_sources = self.metric_sources(name);
        // A built-in name keeps its meaning and its unit, whatever catalogue is loaded.
        if let Some(metric) = builtin::metric(name) {
            let built = self.builtin_metric(metric)?;
            if built.metric.unavailable.is_none() || metric_sources.is_empty() {
                return Ok(vec![built]);
            }
        }
        if metric_sources.is_empty() {
            return self.metric_group(name, own);
        }
        let mut metrics = Vec::new();
        for source in &metric_sources {
            let mut compiled = self.catalog_metric(source)?;
            compiled.metric.name = match self.core_of(source) {
                Some(core) if metric_sources.len() > 1 => format!("{}/{name}/", core.name),
                _ => name.to_owned(),
            };
            metrics.push(compiled);
        }
        Ok(metrics)
    }

    /// The metrics of the catalogue's group `name`.
    fn metric_group(&self, name: &str, own: UserDefinitions<'_>) -> Result<Vec<Compiled>, Failure> {
        let mut members = Vec::new();
        for source in self.catalog.metrics.values().flatten() {
            if source.groups.iter().any(|group| group.eq_ignore_ascii_case(name)) {
                members.push(&source.name);
            }
        }
        members.dedup();
        if members.is_empty() {
            return Err(self.unknown_metric(name));
        }
        let mut metrics = Vec::new();
        for member in members {
            metrics.extend(self.metrics(member, own)?);
        }
        Ok(metrics)
    }

    fn unknown_metric(&self, name: &str) -> Failure {
        let hint = if self.is_event(name) {
            "; it is an event, so use -e".to_owned()
        } else {
            let sources = self.catalog.metrics.values().flatten();
            let listed = sources.flat_map(|source| source.groups.iter().chain([&source.name]));
            let built_in = builtin::METRICS.iter().map(|metric| metric.name);
            suggest(name, listed.map(String::as_str).chain(built_in))
                .unwrap_or("; `cgmeter events list` shows the names".into())
        };
        Failure::Invalid(format!("unknown metric `{name}`{hint}"))
    }

    pub(super) fn builtin_metric(
        &self,
        metric: &builtin::BuiltinMetric,
    ) -> Result<Compiled, Failure> {
        let source = MetricSource {
            name: metric.name.to_owned(),
            description: metric.description.to_owned(),
            unit: metric.unit.to_owned(),
            ..MetricSource::default()
        };
        self.compile(&source, FormulaOrigin::Builtin, UserDefinitions::default())
    }

    pub(super) fn catalog_metric(&self, source: &MetricSource) -> Result<Compiled, Failure> {
        self.compile(source, FormulaOrigin::Catalog(source), UserDefinitions::default())
    }

    fn compile<'a>(
        &'a self,
        source: &'a MetricSource,
        origin: FormulaOrigin<'a>,
        own: UserDefinitions<'a>,
    ) -> Result<Compiled, Failure> {
        let run = |scope| {
            let mut expander = Expander::new(self, own, scope);
            let value = match origin {
                FormulaOrigin::Builtin => expander.builtin(&source.name),
                _ => expander.named(&source.name, &source.expression, origin, self.core_of(source)),
            };
            (value, expander)
        };
        // The events decide the scope, and the scope decides some constants, such as `#num_cores`.
        // So a metric that turns out to be a package's is expanded a second time.
        let (mut value, mut expander) = run(Scope::Cpu);
        let scope = expander.events.first().map_or(Scope::Cpu, |event| event.scope);
        if scope == Scope::Package {
            (value, expander) = run(scope);
        }
        if value.is_ok() && expander.events.iter().any(|event| event.scope != scope) {
            let why =
                "it mixes a workload's events with a package's, which are nobody's".to_owned();
            value = Err(if origin == FormulaOrigin::User {
                Failure::Invalid(why)
            } else {
                Failure::Absent(why)
            });
        }
        let (value, unavailable, events) = match value {
            Ok(value) => (value.scaled(source.scale.unwrap_or(1.0)), None, expander.events),
            Err(Failure::Absent(why)) => (Formula::UNDEFINED, Some(why), Vec::new()),
            Err(failure) => {
                let file = source.file.iter().map(|file| format!(" of {}", file.display()));
                let place = format!("`{}`{}", source.name, file.collect::<String>());
                return Err(Failure::Invalid(format!("in {place}: {failure}")));
            }
        };
        let formula = if origin == FormulaOrigin::Builtin {
            expander.builtin_formulas.join("; ")
        } else {
            source.expression.clone()
        };
        let MetricSource { name, unit, description, .. } = source.clone();
        let metric = Metric { name, unit, description, formula, scope, unavailable, value };
        Ok(Compiled { metric, events })
    }

    /// A catalogue's definitions of a metric: one for each kind of core, or else the last.
    pub(super) fn metric_sources(&self, name: &str) -> Vec<&MetricSource> {
        let all = self.catalog.metrics.get(&name.to_lowercase()).map_or(&[][..], Vec::as_slice);
        let per_core: Vec<_> = all.iter().filter(|source| self.core_of(source).is_some()).collect();
        let is_for_this_machine =
            |source: &&MetricSource| self.machine.pmus.iter().any(|pmu| source.pmus.matches(pmu));
        if !per_core.is_empty() {
            return per_core;
        }
        all.iter().rfind(is_for_this_machine).or(all.last()).into_iter().collect()
    }

    /// The kind of core that a catalogue's metric names as its PMU, if it names one.
    pub(super) fn core_of(&self, source: &MetricSource) -> Option<&Pmu> {
        self.machine.cores().find(|core| source.pmus.pmu.is_some() && source.pmus.matches(core))
    }

    pub(super) fn is_metric(&self, name: &str) -> bool {
        builtin::metric(name).is_some() || self.catalog.metrics.contains_key(&name.to_lowercase())
    }

    pub(super) fn is_event(&self, name: &str) -> bool {
        let Ok(spec) = Spec::parse(name) else { return false };
        let known = |name| generic::lookup(name).is_some() || self.why_absent(name).is_some();
        spec.slashed || raw(&spec.head).is_some() || known(&spec.head)
    }

    /// The metric that `name` means in `from`'s formula, unless it means an event.
    pub(super) fn metric_meant(&self, from: &MetricSource, name: &str) -> Option<&MetricSource> {
        let all = self.catalog.metrics.get(&name.to_lowercase())?;
        let found = all.iter().rfind(|source| source.pmus == from.pmus).or(all.last())?;
        let is_event = found.attached || (std::ptr::eq(found, from) && self.is_event(name));
        (!is_event).then_some(found)
    }
}
