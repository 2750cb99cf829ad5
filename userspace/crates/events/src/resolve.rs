//! Finds what an event's name means on one machine.
//!
//! On each PMU, a catalogue takes precedence over sysfs, and sysfs over our own tables and the
//! generic names.

use std::borrow::Cow;
use std::cell::Cell;

use super::builtin::LlcMisses;
use super::pmu::{Definition, Pmu};
use super::syntax::{self, MODIFIER_ADVICE, Spec, Term};
use super::tool::ToolEvent;
use super::{Catalog, Counter, CounterKind, Encoding, Event, Failure, Machine, Scope};
use super::{builtin, generic};

pub const NO_PMU: &str = "this host has no PMU; in a VM, enable the virtual PMU or pick an \
                          instance type that has one";

/// perf's terms for sampling, for following a task, and for how it prints a CPU's counts.
const IGNORED_TERMS: [&str; 6] =
    ["period", "freq", "inherit", "no-inherit", "percore", "metric-id"];

/// The `config` of Intel's `slots`.
const SLOTS_CONFIG: u64 = 0x400;

/// The `config` of Intel's eight `topdown-*` shares of `slots` is this, with any of the bits below.
const SLOTS_SHARE_CONFIG: u64 = 0x8000;
const SLOTS_SHARE_BITS: u64 = 0x0700;

/// Knows every name on one machine, with the user's catalogues.
#[derive(Default)]
pub struct Resolver {
    pub machine: Machine,
    pub(super) catalog: Catalog,
    /// How many operands the metrics of the present listing or selection have expanded to.
    pub(super) operands: Cell<usize>,
}

/// What a name means on one PMU.
enum Found<'a> {
    /// An event whose terms the PMU's format encodes.
    Defined(&'a Pmu, Cow<'a, Definition>),
    /// An event whose encoding the kernel's ABI fixes, with the core PMU that will count it, if
    /// any.
    Fixed(Option<&'a Pmu>, Encoding),
}

impl Resolver {
    pub fn new(machine: Machine, catalog: Catalog) -> Self {
        Self { machine, catalog, operands: Cell::new(0) }
    }

    /// The event, which is unavailable if it needs another machine. Only a mistake fails.
    pub(crate) fn event(&self, spec: &Spec) -> Result<Event, Failure> {
        match self.event_on(spec, None).map_err(|failure| self.explain(failure)) {
            Err(Failure::Absent(why)) => Ok(Event {
                description: self.describe(&spec.head),
                unavailable: Some(why),
                ..Event::new(&spec.text, Vec::new())
            }),
            result => result,
        }
    }

    /// On a hybrid CPU, `core` confines a bare name to one kind of core.
    pub(super) fn event_on(&self, spec: &Spec, core: Option<&Pmu>) -> Result<Event, Failure> {
        let mut terms = spec.terms.clone();
        let mut take = |key: &str| {
            let at = terms.iter().position(|term| term.key == key && term.value.is_some())?;
            terms.remove(at).value
        };
        let label = take("name");
        let only_on = take("cpu");
        terms.retain(|term| !IGNORED_TERMS.contains(&term.key.as_str()));
        if let Some(tool) = ToolEvent::of(spec) {
            return Err(Failure::Absent(tool.why_uncounted().to_owned()));
        }

        let all = self.machine.pmus.iter();
        let named_pmus: Vec<_> =
            all.clone().filter(|pmu| spec.slashed && pmu.answers_to(&spec.head)).collect();
        let core = if self.machine.is_hybrid() { core } else { None };
        let is_allowed = |pmu: &&Pmu| !pmu.is_core || core.is_none_or(|core| core.name == pmu.name);
        let (name, found) = match named_pmus.first() {
            Some(pmu) => {
                let name = take_name(&mut terms, pmu);
                (name.clone(), self.find_on(&named_pmus, name.as_deref())?)
            }
            None => {
                let found = self.find(&all.filter(is_allowed).collect::<Vec<_>>(), &spec.head);
                (Some(spec.head.clone()), found.map_err(|failure| self.no_pmu(spec, failure))?)
            }
        };

        let mut event = self.build(spec, &found, &terms)?;
        let is_bare_core_event = named_pmus.is_empty() && event.is_on_the_core_pmu();
        let confined_to = if is_bare_core_event { core } else { None };
        if let Some(label) = label {
            event.name = label;
        } else if let Some(core) = confined_to {
            event.name = spec.text_on(&core.name);
        }
        if let Some(pmu) = &only_on {
            let Some(core) = self.machine.cores().find(|core| core.answers_to(pmu)) else {
                return Err(Failure::Absent(format!("no core's PMU is `{pmu}`")));
            };
            for counter in &mut event.counters {
                counter.cpus.clone_from(&core.cpus);
            }
        }
        if let Some(generic) = name.as_deref().and_then(generic::lookup)
            && named_pmus.iter().all(|pmu| pmu.is_core)
        {
            event.description.clone_from(&generic.description);
            let is_on_every_core =
                named_pmus.is_empty() && confined_to.is_none() && only_on.is_none();
            if is_on_every_core && terms.is_empty() {
                event.generic = Some(Encoding { exclude: spec.exclude(), ..generic.encoding });
            }
            if generic.encoding == Encoding::CACHE_MISSES
                && let Some(level) = self.machine.cache_level()
            {
                event.description = format!("Misses of {}, on this CPU", level.in_words());
                event.cache_level = Some(level);
            }
        } else if event.description.is_empty() {
            event.description = self.describe(name.as_deref().unwrap_or_default());
        }
        Ok(event)
    }

    /// Looks for a bare name on all of `pmus`.
    fn find<'a>(&'a self, pmus: &[&'a Pmu], name: &str) -> Result<Vec<Found<'a>>, Failure> {
        let cores: Vec<_> = pmus.iter().copied().filter(|pmu| pmu.is_core).collect();
        if let Some(generic) = generic::lookup(name) {
            if generic.encoding.pmu_type != generic::SOFTWARE && !cores.is_empty() {
                return self.find_on(&cores, Some(name));
            }
            if generic.encoding == Encoding::LLC_MISSES {
                return Err(Failure::Absent(NO_PMU.into()));
            }
            return Ok(vec![Found::Fixed(None, generic.encoding)]);
        }
        if let Some((system, tracepoint)) = name.split_once(':') {
            let id = self.machine.tracepoint(system, tracepoint);
            // libpfm has a colon before a unit mask, where perf has a dot.
            let dotted = format!("{system}.{tracepoint}");
            if id.is_none() && (system == system.to_uppercase() || self.is_event(&dotted)) {
                return self.find(pmus, &dotted);
            }
            let id = id.ok_or_else(|| {
                Failure::Invalid(format!(
                    "`{name}` is not a tracepoint in /sys/kernel/tracing, where tracefs must be \
                     mounted, and `{tracepoint}` is not a modifier; {MODIFIER_ADVICE}"
                ))
            })?;
            return Ok(vec![Found::Fixed(None, Encoding::new(generic::TRACEPOINT, id))]);
        }
        if cores.is_empty()
            && let Some(config) = raw(name)
        {
            return Ok(vec![Found::Fixed(None, Encoding::new(generic::RAW, config))]);
        }
        if let Ok(found) = self.find_on(&cores, Some(name)) {
            return Ok(found);
        }
        let pmus_with_it: Vec<_> =
            pmus.iter().copied().filter(|pmu| self.definition(pmu, name).is_some()).collect();
        // The counts of uncore boxes of one kind are added up. Across kinds, the name is ambiguous.
        let mut families: Vec<_> =
            pmus_with_it.iter().map(|pmu| format!("`{}/{name}/`", pmu.family())).collect();
        families.dedup();
        let is_one_entry =
            self.catalog.events.get(&name.to_lowercase()).is_some_and(|all| all.len() == 1);
        if families.len() > 1 && !is_one_entry {
            let choices = families.join(" or ");
            return Err(Failure::Invalid(format!("several PMUs have `{name}`; write {choices}")));
        }
        self.find_on(&pmus_with_it, Some(name))
    }

    /// Looks for `name` on each of `pmus`. With no name, the user's terms are the whole encoding.
    fn find_on<'a>(
        &'a self,
        pmus: &[&'a Pmu],
        name: Option<&str>,
    ) -> Result<Vec<Found<'a>>, Failure> {
        let found: Vec<_> = pmus.iter().filter_map(|pmu| self.find_on_one(pmu, name)).collect();
        if found.is_empty() {
            return Err(Failure::Unknown(name.unwrap_or_default().to_owned()));
        }
        Ok(found)
    }

    fn find_on_one<'a>(&'a self, pmu: &'a Pmu, name: Option<&str>) -> Option<Found<'a>> {
        let Some(name) = name else { return Some(Found::Defined(pmu, Cow::default())) };
        let generic = generic::lookup(name).map(|generic| generic.encoding);
        if let Some(generic) = generic
            && generic.pmu_type == generic::SOFTWARE
        {
            return if pmu.name == "software" { Some(Found::Fixed(None, generic)) } else { None };
        }
        if let Some(definition) = self.definition(pmu, name) {
            return Some(Found::Defined(pmu, definition));
        }
        if let Some(config) = raw(name) {
            return Some(Found::raw(pmu, config));
        }
        if generic == Some(Encoding::LLC_MISSES) {
            return match LlcMisses::of(pmu.cpuid.as_deref()?)? {
                LlcMisses::CacheMisses => self.find_on_one(pmu, Some("cache-misses")),
                LlcMisses::Config(config) => Some(Found::raw(pmu, config)),
            };
        }
        if pmu.is_core { Some(Found::Fixed(Some(pmu), generic?)) } else { None }
    }

    /// The definition of `name` on `pmu`: the last catalogue's, or else sysfs's, or else our own.
    pub(super) fn definition<'a>(
        &'a self,
        pmu: &'a Pmu,
        name: &str,
    ) -> Option<Cow<'a, Definition>> {
        let name = name.to_lowercase();
        let mut listed = self.catalog.events.get(&name).into_iter().flatten();
        let listed = listed.rfind(|(pmus, _)| pmus.matches(pmu)).map(|(_, definition)| definition);
        let known = listed.or_else(|| pmu.events.get(&name)).map(Cow::Borrowed);
        known.or_else(|| pmu.design?.event(&name).map(Cow::Owned))
    }

    fn build(&self, spec: &Spec, found: &[Found<'_>], terms: &[Term]) -> Result<Event, Failure> {
        let mut event = Event::new(&spec.text, Vec::new());
        for found in found {
            let mut counter = match found {
                Found::Fixed(_, _) if !terms.is_empty() => {
                    let message =
                        format!("`{}` has a generic event, which takes no terms", spec.text);
                    return Err(Failure::Invalid(message));
                }
                Found::Fixed(core, encoding) => self.fixed_counter(*core, *encoding),
                Found::Defined(pmu, definition) => {
                    if pmu.cpumask.is_some() || (definition.per_package && !pmu.is_core) {
                        event.scope = Scope::Package;
                    }
                    event.scale = definition.scale.unwrap_or(1.0);
                    event.unit.clone_from(&definition.unit);
                    event.description.clone_from(&definition.description);
                    self.defined_counter(pmu, definition, terms, event.scope)?
                }
            };
            let exclude = spec.exclude();
            // An event that counts only guests, or neither user nor kernel, can rightly stay at
            // zero.
            let sees_work = !(exclude.host || (exclude.user && exclude.kernel));
            event.always_occurs |= sees_work && found.always_occurs(counter.encoding);
            counter.encoding.exclude = exclude;
            event.counters.push(counter);
        }
        Ok(event)
    }

    fn fixed_counter(&self, core: Option<&Pmu>, mut encoding: Encoding) -> Counter {
        let on_core = ![generic::SOFTWARE, generic::TRACEPOINT].contains(&encoding.pmu_type);
        let kind = if on_core { CounterKind::General } else { CounterKind::Other };
        let hybrid_core = if self.machine.is_hybrid() { core } else { None };
        let Some(core) = hybrid_core else {
            let pmu = generic::pmu_name(encoding.pmu_type).to_owned();
            return Counter { pmu, encoding, cpus: None, kind };
        };
        // On x86, where one kind of core has the raw type, the top half of a generic event's
        // `config` chooses the PMU. Arm refuses that up to Linux 6.1, and needs none: the kernel
        // finds the PMU by the CPU, and its driver has its own encoding for the event.
        if self.machine.cores().any(|core| core.pmu_type == generic::RAW) {
            encoding.config[0] |= u64::from(core.pmu_type) << 32;
        }
        Counter { pmu: core.name.clone(), encoding, cpus: core.cpus.clone(), kind }
    }

    fn defined_counter(
        &self,
        pmu: &Pmu,
        definition: &Definition,
        terms: &[Term],
        scope: Scope,
    ) -> Result<Counter, Failure> {
        if let Some(why) = &definition.uncountable {
            return Err(Failure::Absent(why.clone()));
        }
        // A table that does not suit this kernel is not the user's mistake.
        let unsuited =
            |why: String| Failure::Absent(format!("this kernel cannot encode it: {why}"));
        let mut all = syntax::terms(&definition.terms).map_err(|err| unsuited(err.to_string()))?;
        if let Err(Failure::Invalid(why)) = pmu.encode(&all) {
            return Err(unsuited(why));
        }
        all.extend_from_slice(terms);
        let config = pmu.encode(&all)?;

        let has_slots = pmu.events.contains_key("slots");
        let kind = match config[0] {
            _ if !pmu.is_core => CounterKind::Other,
            SLOTS_CONFIG if has_slots => CounterKind::Slots,
            code if has_slots && code & !SLOTS_SHARE_BITS == SLOTS_SHARE_CONFIG => {
                CounterKind::SlotsShare
            }
            _ => CounterKind::General,
        };
        let cpus = match scope {
            Scope::Package => {
                pmu.cpumask.clone().or_else(|| Some(self.machine.one_cpu_per_package()))
            }
            Scope::Cpu if self.machine.is_hybrid() => pmu.cpus.clone(),
            Scope::Cpu => None,
        };
        let encoding = Encoding { config, ..Encoding::new(pmu.pmu_type, 0) };
        Ok(Counter { pmu: pmu.name.clone(), encoding, cpus, kind })
    }

    /// In `head/terms/`, a head that is nothing we know is most likely a PMU.
    fn no_pmu(&self, spec: &Spec, failure: Failure) -> Failure {
        let head = &spec.head;
        match failure {
            Failure::Unknown(_) if spec.slashed && head == "cpu" => Failure::Absent(NO_PMU.into()),
            Failure::Unknown(_) if spec.slashed && !head.contains('.') => {
                let hint = suggest(head, self.machine.pmus.iter().map(Pmu::family));
                Failure::Absent(format!(
                    "this host has no PMU `{head}`{}",
                    hint.unwrap_or_default()
                ))
            }
            failure => failure,
        }
    }

    /// Tells a name that this machine lacks from one that is misspelt.
    pub(super) fn explain(&self, failure: Failure) -> Failure {
        let Failure::Unknown(name) = failure else { return failure };
        if let Some(why) = self.why_absent(&name) {
            return Failure::Absent(why);
        }
        if let Some(model) = self.catalog.model_with(&name) {
            return Failure::Absent(format!("this CPU lacks it, though `{model}` has it"));
        }
        let advice = if self.catalog.events.is_empty() {
            "; `cgmeter events list` shows the names, and --catalog adds a vendor's"
        } else {
            "; `cgmeter events list` shows the names"
        };
        let hint = if self.is_metric(&name) {
            Some("; it is a metric, so use -M".to_owned())
        } else {
            suggest(&name, self.event_names())
        };
        Failure::Invalid(format!("unknown event `{name}`{}", hint.as_deref().unwrap_or(advice)))
    }

    /// Why this machine lacks an event that some table names. It is `None` if no table does.
    pub(super) fn why_absent(&self, name: &str) -> Option<String> {
        if generic::lookup(name).is_some_and(|generic| generic.encoding == Encoding::LLC_MISSES) {
            return Some("cgmeter knows of no event for the last-level cache on this CPU".into());
        }
        let listed = self.catalog.events.get(&name.to_lowercase()).and_then(|all| all.last());
        let is_builtin = builtin::events().any(|(known, _)| known.eq_ignore_ascii_case(name));
        let elsewhere = self.machine.pmus.iter().find(|pmu| self.definition(pmu, name).is_some());
        let has_builtin_events = |core: &Pmu| core.design.is_some_and(|design| design.has_events());
        Some(match (elsewhere, listed.and_then(|(pmus, _)| pmus.pmu.as_ref())) {
            (Some(pmu), _) => format!("only the PMU `{}` has it", pmu.family()),
            (_, Some(pmu)) => format!("this host has no PMU `{pmu}`"),
            _ if listed.is_none() && !is_builtin => return None,
            _ if self.machine.cores().next().is_none() => NO_PMU.to_owned(),
            _ if !self.catalog.events.is_empty()
                || self.machine.cores().any(has_builtin_events) =>
            {
                "this CPU lacks it".to_owned()
            }
            _ => "this CPU lacks it, unless a --catalog says otherwise".to_owned(),
        })
    }

    /// Every event's name that any table has, some more than once.
    pub(super) fn event_names(&self) -> impl Iterator<Item = &str> {
        let generic = generic::all().iter().map(|generic| generic.name.as_str());
        let published = self.machine.pmus.iter().flat_map(|pmu| pmu.events.values());
        let listed = self.catalog.events.values().flatten().map(|(_, definition)| definition);
        let fixed = generic::synonyms().chain(builtin::events().map(|(name, _)| name));
        let defined = published.chain(listed).map(|definition| definition.name.as_str());
        generic.chain(fixed.map(|name| -> &str { name })).chain(defined)
    }

    /// What any table says of an event, on whatever PMU.
    pub(super) fn describe(&self, name: &str) -> String {
        let listed = self.catalog.events.get(&name.to_lowercase()).and_then(|all| all.last());
        let builtin = || builtin::events().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let listed = listed.map(|(_, definition)| definition.description.as_str());
        let generic = || generic::lookup(name).map(|generic| generic.description.as_str());
        listed.or_else(|| Some(builtin()?.1)).or_else(generic).unwrap_or_default().to_owned()
    }
}

impl<'a> Found<'a> {
    fn raw(pmu: &'a Pmu, config: u64) -> Self {
        let terms = format!("config={config:#x}");
        Self::Defined(pmu, Cow::Owned(Definition { terms, ..Definition::default() }))
    }

    fn always_occurs(&self, encoding: Encoding) -> bool {
        match self {
            Self::Defined(pmu, _) => pmu.always_occurring.contains(&encoding.config[0]),
            Self::Fixed(..) => builtin::generic_always_occurs(encoding),
        }
    }
}

impl Counter {
    /// What must lead any group that this counter is in.
    pub fn leader(&self) -> Option<Encoding> {
        let slots = Encoding { config: [SLOTS_CONFIG, 0, 0, 0], ..self.encoding };
        (self.kind == CounterKind::SlotsShare).then_some(slots)
    }
}

/// Takes the event's name from among `pmu/name,terms/`, or from `pmu/event=name/`.
fn take_name(terms: &mut Vec<Term>, pmu: &Pmu) -> Option<String> {
    let at = terms.iter().position(|Term { key, value }| match value {
        None => !pmu.has_field(key),
        Some(value) => key == "event" && value.starts_with(char::is_alphabetic),
    })?;
    let Term { key, value } = terms.remove(at);
    value.or(Some(key))
}

/// The `config` of a raw event such as `r1a8`.
pub fn raw(name: &str) -> Option<u64> {
    u64::from_str_radix(name.strip_prefix('r')?.trim_start_matches("0x"), 16).ok()
}

/// The end of a sentence that offers the names that `name` may be a misspelling of.
pub fn suggest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    /// A longer name may have more typing mistakes, within bounds that keep the guesses likely.
    const CHARS_PER_EDIT: usize = 6;
    const FEWEST_EDITS: usize = 2;
    const MOST_EDITS: usize = 4;
    const MOST_SUGGESTIONS: usize = 3;

    let allowed_edits = (name.len() / CHARS_PER_EDIT).clamp(FEWEST_EDITS, MOST_EDITS);
    let name = name.to_lowercase();
    let mut near: Vec<_> = known
        .filter(|known| known.len().abs_diff(name.len()) <= allowed_edits)
        .map(|known| (strsim::osa_distance(&name, &known.to_lowercase()), known))
        .collect();
    near.sort_by_key(|&(edits, known)| (edits, known.to_lowercase()));
    near.dedup_by(|(_, a), (_, b)| a.eq_ignore_ascii_case(b));
    let &(least_edits, _) = near.first()?;
    // At least half of a short name must be right.
    if least_edits > allowed_edits.min(name.len() / 2) {
        return None;
    }
    let best = near.iter().take(MOST_SUGGESTIONS).filter(|(edits, _)| *edits == least_edits);
    let best: Vec<_> = best.map(|(_, known)| format!("`{known}`")).collect();
    Some(format!("; did you mean {}?", best.join(" or ")))
}
