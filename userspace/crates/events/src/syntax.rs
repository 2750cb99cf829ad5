//! Parses the lists that `-e` and `-M` take. What a name means is decided in `resolve` and
//! `compile`.

use anyhow::{Context, Result, bail, ensure};

use super::Exclude;

/// perf's modifiers. Those from `p` on say how to sample or schedule an event, and change nothing
/// in a workload's count. `I` leaves out the idle task, which has a row of its own here.
const MODIFIERS: &str = "ukhGHWpPSDebI";
pub const MODIFIER_ADVICE: &str = "use u, k, h, G or H";

/// One event: `name`, `name:term=value:u`, `pmu/terms/u` or `name/terms/u`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub text: String,
    /// An event's name, a tracepoint's `system:name` or, if `slashed`, perhaps a PMU's.
    pub head: String,
    /// Whether it has the form `head/terms/`.
    pub slashed: bool,
    pub terms: Vec<Term>,
    modifiers: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Term {
    pub key: String,
    pub value: Option<String>,
}

/// One event, or a `{group}`.
#[derive(Debug)]
pub struct Item {
    pub specs: Vec<Spec>,
    /// Whether the group may be split if it does not fit, as `:W` allows.
    pub weak: bool,
}

/// `name` or `name=expression`.
#[derive(Debug, PartialEq, Eq)]
pub struct MetricItem<'a> {
    pub name: &'a str,
    pub expression: Option<&'a str>,
}

pub fn event_list(list: &str) -> Result<Vec<Item>> {
    split(list, '/', ['{', '}'])?.into_iter().map(item).collect()
}

pub fn metric_list(list: &str) -> Result<Vec<MetricItem<'_>>> {
    let item = |text| {
        let (name, expression) = match str::split_once(text, '=') {
            Some((name, expression)) => (name.trim(), Some(expression.trim())),
            None => (text, None),
        };
        ensure!(!name.is_empty(), "a metric's name is empty");
        // Catalogues have odder names than users may give their own metrics.
        let others = if expression.is_some() { "_.-" } else { "_.-%;" };
        let plain = name.chars().all(|c| c.is_alphanumeric() || others.contains(c));
        ensure!(plain, "`{name}` is not a metric's name; write an expression as `name=expression`");
        Ok(MetricItem { name, expression })
    };
    split(list, '@', ['(', ')'])?.into_iter().map(item).collect()
}

/// Splits at the commas that are not escaped, in brackets or between a pair of `fence`s.
fn split(list: &str, fence: char, [open, close]: [char; 2]) -> Result<Vec<&str>> {
    let mut parts = Vec::new();
    let mut start = 0;
    let mut depth = 0_usize;
    let mut fenced = false;
    let mut chars = list.char_indices();
    while let Some((at, c)) = chars.next() {
        match c {
            '\\' => {
                // The escaped character has no special meaning.
                chars.next();
            }
            _ if c == fence => fenced = !fenced,
            _ if fenced => {}
            _ if c == open => depth += 1,
            _ if c == close => {
                depth = depth.checked_sub(1).with_context(|| format!("`{c}` closes nothing"))?;
            }
            ',' if depth == 0 => {
                parts.push(&list[start..at]);
                start = at + 1;
            }
            _ => {}
        }
    }
    ensure!(!fenced, "a closing `{fence}` is missing");
    ensure!(depth == 0, "a closing `{close}` is missing");
    Ok(parts.into_iter().chain([&list[start..]]).map(str::trim).collect())
}

fn item(text: &str) -> Result<Item> {
    let Some((members, after)) = text.strip_prefix('{').and_then(|rest| rest.rsplit_once('}'))
    else {
        return Ok(Item { specs: vec![Spec::parse(text)?], weak: false });
    };
    let modifiers = after.strip_prefix(':').unwrap_or(after);
    check_modifiers(modifiers, text)?;
    let shared = modifiers.replace('W', "");
    let member = |text| Ok(Spec::parse(text)?.with_modifiers(&shared));
    let specs = split(members, '/', ['{', '}'])?.into_iter().map(member).collect::<Result<_>>()?;
    Ok(Item { specs, weak: modifiers.contains('W') })
}

impl Spec {
    pub fn parse(text: &str) -> Result<Self> {
        ensure!(
            !text.contains(['{', '}']),
            "in `{text}`, a group must be a whole item of the list"
        );
        if let Some(perf) = perf_spelling(text) {
            bail!("`{text}` is libpfm's spelling; in perf's, write `{perf}`");
        }
        let (head, inside, suffixes) = match text.split_once('/') {
            Some((head, rest)) => {
                let (inside, after) = rest.split_once('/').context("a closing `/` is missing")?;
                (head, Some(inside), after)
            }
            None => {
                text.split_once(':').map_or((text, None, ""), |(head, rest)| (head, None, rest))
            }
        };
        ensure!(!head.is_empty(), "an event's name is empty");
        ensure!(!head.contains(char::is_whitespace), "`{head}` has a space; separate with commas");
        let mut spec = Self {
            text: text.to_owned(),
            head: head.to_owned(),
            slashed: inside.is_some(),
            terms: terms(inside.unwrap_or_default())?,
            modifiers: String::new(),
        };
        for (index, suffix) in suffixes.split(':').enumerate() {
            let checked = check_modifiers(suffix, text);
            // One or two unknown letters are more likely a mistyped modifier.
            let is_tracepoint_name =
                checked.is_err() && index == 0 && !spec.slashed && suffix.len() > 2;
            if suffix.contains('=') {
                spec.terms.extend(terms(suffix)?);
            } else if is_tracepoint_name {
                spec.head = format!("{head}:{suffix}");
            } else {
                checked?;
                spec.modifiers += suffix;
            }
        }
        Ok(spec)
    }

    pub fn with_modifiers(mut self, modifiers: &str) -> Self {
        let new: String = modifiers.chars().filter(|c| !self.modifiers.contains(*c)).collect();
        let needs_no_colon = self.text.ends_with(|c| c == '/' || self.modifiers.contains(c));
        if !new.is_empty() && !needs_no_colon {
            self.text.push(':');
        }
        self.text += &new;
        self.modifiers += &new;
        self
    }

    /// The same event, spelt so that it means only `pmu`'s.
    pub fn text_on(&self, pmu: &str) -> String {
        let terms = self.terms.iter().map(|Term { key, value }| match value {
            Some(value) => format!(",{key}={value}"),
            None => format!(",{key}"),
        });
        format!("{pmu}/{}{}/{}", self.head, terms.collect::<String>(), self.modifiers)
    }

    /// The modes that the modifiers exclude. Naming any of `u`, `k` and `h` excludes the others,
    /// and so does naming `G` or `H`.
    pub fn exclude(&self) -> Exclude {
        let excludes =
            |mode, set: &[char]| self.modifiers.contains(set) && !self.modifiers.contains(mode);
        let levels = &['u', 'k', 'h'];
        let sides = &['G', 'H'];
        Exclude {
            user: excludes('u', levels),
            kernel: excludes('k', levels),
            hypervisor: excludes('h', levels),
            host: excludes('H', sides),
            guest: excludes('G', sides),
        }
    }
}

impl Exclude {
    /// The modifiers that exclude just these modes.
    pub(crate) fn modifiers(self) -> String {
        let levels = [('u', self.user), ('k', self.kernel), ('h', self.hypervisor)];
        let sides = [('G', self.guest), ('H', self.host)];
        let mut modifiers = String::new();
        for set in [&levels[..], &sides] {
            if set.iter().any(|(_, excluded)| *excluded) {
                let included = set.iter().filter(|(_, excluded)| !excluded);
                modifiers.extend(included.map(|(letter, _)| letter));
            }
        }
        modifiers
    }
}

/// perf's spelling of libpfm's `pmu::EVENT:MASK` or `EVENT:MASK:MASK`, if `text` is one of those.
/// A plain `EVENT:MASK` looks like a tracepoint, and is left to the resolver.
fn perf_spelling(text: &str) -> Option<String> {
    let is_name =
        |part: &&str| part.len() > 2 && !part.contains(|c: char| c == '=' || c.is_lowercase());
    let (pmu, event) = text.split_once("::").unwrap_or(("", text));
    let names: Vec<_> = event.split(':').take_while(is_name).collect();
    let has_pmu_and_event = !pmu.is_empty() && !names.is_empty();
    let has_several_masks = names.len() > 2;
    if has_pmu_and_event || has_several_masks { Some(names.join(".")) } else { None }
}

fn check_modifiers(modifiers: &str, text: &str) -> Result<()> {
    match modifiers.chars().find(|modifier| !MODIFIERS.contains(*modifier)) {
        Some(unknown) => bail!("unknown modifier `{unknown}` in `{text}`; {MODIFIER_ADVICE}"),
        None => Ok(()),
    }
}

/// `key=value,key`, as users, sysfs and catalogues all write them.
pub fn terms(text: &str) -> Result<Vec<Term>> {
    let term = |term: &str| {
        let (key, value) = match term.split_once('=') {
            Some((key, value)) => (key, Some(value)),
            None => (term, None),
        };
        let value = value.map(|value| value.trim().trim_matches('\'').to_owned());
        let whole = !key.trim().is_empty() && value.as_deref() != Some("");
        ensure!(whole, "`{term}` is not a term such as `umask=0x1`");
        Ok(Term { key: key.trim().to_owned(), value })
    };
    text.split(',').filter(|term| !term.trim().is_empty()).map(term).collect()
}

/// Decimal, or hexadecimal after `0x`.
pub fn number(text: &str) -> Option<u64> {
    match text.trim().split_at_checked(2) {
        Some(("0x" | "0X", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.trim().parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn check(list: &str, expected: &[&[&str]]) {
        let texts = |item: Item| item.specs.into_iter().map(|spec| spec.text).collect::<Vec<_>>();
        assert_eq!(event_list(list).unwrap().into_iter().map(texts).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn commas_split_only_outside_terms_and_groups() {
        check("cs, cpu/event=1,inv/u", &[&["cs"], &["cpu/event=1,inv/u"]]);
        check("{a,cpu/x=1,y/},b", &[&["a", "cpu/x=1,y/"], &["b"]]);
    }

    #[test]
    fn a_group_s_modifiers_go_to_its_members() {
        check("{a,b:k,p/c/,d:cmask=1,e:u}:uW", &[&["a:u", "b:ku", "p/c/u", "d:cmask=1:u", "e:u"]]);
    }

    #[test]
    fn a_colon_starts_terms_modifiers_or_a_tracepoint_s_name() {
        let spec = Spec::parse("a.b:cmask=0x4:u").unwrap();
        assert_eq!(spec.text_on("cpu"), "cpu/a.b,cmask=0x4/u");
        assert_eq!(Spec::parse("sched:sched_switch:k").unwrap().head, "sched:sched_switch");
    }

    #[test]
    fn a_modifier_excludes_the_rest_of_its_set() {
        let none = Exclude::default();
        let exclude = |name| Spec::parse(name).unwrap().exclude();
        assert_eq!(exclude("cycles:pp"), none);
        assert_eq!(exclude("cpu/cycles/u"), Exclude { kernel: true, hypervisor: true, ..none });
        assert_eq!(exclude("cycles:ukG"), Exclude { hypervisor: true, host: true, ..none });
    }

    #[test]
    fn mistakes_are_named() {
        let error = |list| event_list(list).unwrap_err().to_string();
        assert_eq!(error("cycles,"), "an event's name is empty");
        assert_eq!(error("cpu/event=1,cs"), "a closing `/` is missing");
        assert_eq!(error("{a,b"), "a closing `}` is missing");
        assert_eq!(error("cpu/event=/"), "`event=` is not a term such as `umask=0x1`");
        assert!(error("cycles:z").starts_with("unknown modifier `z`"));
        assert!(
            error("skx::BR_INST_RETIRED:NEAR_CALL:u=1").ends_with("`BR_INST_RETIRED.NEAR_CALL`")
        );
        assert!(error("{a,{b}}").contains("a group must be a whole item"));
        assert!(metric_list("a / b").unwrap_err().to_string().contains("`name=expression`"));
    }

    #[test]
    fn a_metric_s_expression_keeps_its_commas() {
        let items = metric_list(r"ipc, x = max(a, b),y=cpu@a,cmask=1@ + b\,c").unwrap();
        let items: Vec<_> = items.iter().map(|item| (item.name, item.expression)).collect();
        let y = r"cpu@a,cmask=1@ + b\,c";
        assert_eq!(items, [("ipc", None), ("x", Some("max(a, b)")), ("y", Some(y))]);
    }

    proptest! {
        #![proptest_config(cgmeter_testing::seeded())]

        #[test]
        fn whatever_parses_parses_the_same_from_its_own_text(list in r"[{},/:=ukWé\\a ]{0,14}") {
            drop(metric_list(&list));
            for spec in event_list(&list).into_iter().flatten().flat_map(|item| item.specs) {
                prop_assert_eq!(Spec::parse(&spec.text).unwrap().exclude(), spec.exclude());
            }
        }
    }
}
