//! Which words of a pod's name were generated, and which a person chose.
//!
//! The kubelet does not say who owns a pod, so the name must. A word counts as generated only if it
//! has a generator's alphabet and length, stands where that generator puts it and, if it is a time,
//! is near the time of the data. Any other word stays, as a wrong match is worse than none.

use std::ops::RangeInclusive;

use cgmeter_model::Period;

/// Kubernetes makes a name unique with five of these characters. They have no vowel, and spell no word.
const RANDOM_ALPHABET: &str = "bcdfghjklmnpqrstvwxz2456789";
const RANDOM_CHARS: usize = 5;

/// Kubernetes cuts a name before its random characters, so that the whole is no longer than this.
const LONGEST_NAME: usize = 63;

/// A ReplicaSet's hash is a 32-bit number, whose ten decimal digits are written as these.
const HASH_ALPHABET: &str = "456789bcdf";

/// All but one in 40,000 such numbers have this many digits.
const HASH_CHARS: RangeInclusive<usize> = 6..=10;

/// Nearly all have this many. Dates and most ids have fewer, so a shorter number is not taken for a hash.
const USUAL_HASH_CHARS: RangeInclusive<usize> = 9..=10;

/// A CronJob's pod has its scheduled time in this many digits, as minutes since 1970.
const MINUTE_DIGITS: usize = 8;

/// The name of a CronJob has at most 52 characters, so a cut leaves this many of those digits.
const LEAST_MINUTE_DIGITS: usize = 5;

/// How long a scheduled run may go on, and how far ahead the scheduler's clock may be. One in 700
/// numbers of eight digits is a minute within these bounds.
const LONGEST_RUN_NS: u64 = 90 * DAY_NS;
const MOST_SKEW_NS: u64 = DAY_NS;
const DAY_NS: u64 = 24 * 60 * MINUTE_NS;
const MINUTE_NS: u64 = 60_000_000_000;

/// Airflow and GitLab end a pod's name in this many random letters and digits.
const TASK_ID_CHARS: usize = 8;

/// Airflow's name for the container of a task.
const TASK_CONTAINER: &str = "base";

/// The hexadecimal digits in the id of one run of a Spark application.
const SPARK_ID_DIGITS: usize = 16;

/// The digits in the number of a Knative revision, which is padded with zeros.
const REVISION_DIGITS: usize = 5;

/// A longer number at the end of a name is taken for an id, and not for a StatefulSet's ordinal.
const MOST_ORDINAL_DIGITS: usize = 4;

pub struct PodName<'a> {
    whole: &'a str,
    words: Vec<&'a str>,
    /// Positions in `words`. The first word is never among them.
    generated: Vec<usize>,
}

impl<'a> PodName<'a> {
    /// `seen` is when the pod ran, and `container` is the name of any one of its containers.
    pub fn new(whole: &'a str, container: Option<&str>, seen: Period) -> Self {
        let mut words: Vec<_> = whole.split('-').collect();
        let generated = if let Some(generated) = by_a_framework(&words, container, seen) {
            generated
        } else if let [owner @ .., last] = &words[..]
            && !owner.is_empty()
            && is_random(last)
        {
            [in_the_owner(owner, seen), vec![owner.len()]].concat()
        } else if let Some((start, random)) = split_cut_name(whole) {
            words = start.split('-').chain([random]).collect();
            let owner = &words[..words.len() - 1];
            [in_a_cut_owner(owner, seen), vec![owner.len()]].concat()
        } else if let [_, .., last] = words[..]
            && is_task_id(last)
            && is_jumbled(last)
        {
            vec![words.len() - 1]
        } else {
            Vec::new()
        };
        Self { whole, words, generated }
    }

    /// The name without its generated words. A StatefulSet's ordinal lasts, so it stays.
    pub fn stable(&self) -> String {
        let words = self.words.iter().enumerate();
        let chosen = words.filter(|(position, _)| !self.generated.contains(position));
        chosen.map(|(_, word)| *word).collect::<Vec<_>>().join("-")
    }

    /// What it shares with its replicas: the stable name, without an ordinal.
    pub fn of_replicas(&self) -> String {
        match self.whole.rsplit_once('-') {
            Some((set, ordinal)) if self.generated.is_empty() && is_ordinal(ordinal) => set.into(),
            _ => self.stable(),
        }
    }

    /// Whether `name` is that of its owner, or of an owner's owner. Each of those passed its own
    /// name on, so that name ends just before a generated word, or with one.
    pub fn is_owned_by(&self, name: &str) -> bool {
        let ends_at = |end: usize| self.words[..end].join("-") == name;
        let ends_at_generated = self.generated.iter().any(|&at| ends_at(at) || ends_at(at + 1));
        let was_cut = split_cut_name(self.whole).is_some_and(|(start, _)| name.starts_with(start));
        ends_at_generated || self.of_replicas() == name || was_cut
    }

    /// Whether it is `name` and one more word, which may be an index or an id, or may be a person's choice.
    pub fn may_be_owned_by(&self, name: &str) -> bool {
        let rest = self.whole.strip_prefix(name).and_then(|rest| rest.strip_prefix('-'));
        let Some(rest) = rest else { return false };
        let word = match rest.split_once('-') {
            Some((word, random)) if is_random(random) => word,
            Some(_) => return false,
            None => rest,
        };
        has_digit(word) && (is_number(word) || is_random(word) || word.len() >= TASK_ID_CHARS)
    }
}

/// The generated words of a pod that a framework named itself, if one did.
fn by_a_framework(words: &[&str], container: Option<&str>, seen: Period) -> Option<Vec<usize>> {
    let last = words.len() - 1;
    match *words {
        // Spark: APPLICATION-ID-driver, and APPLICATION-ID-exec-NUMBER.
        [_, .., id, "driver"] if is_spark_id(id) => Some(vec![last - 1]),
        [_, .., id, "exec", number] if is_spark_id(id) && is_number(number) => {
            Some(vec![last - 2, last])
        }
        // GitLab: runner-TOKEN-project-NUMBER-concurrent-SLOT-ID.
        [_, .., "concurrent", slot, id] if is_number(slot) && is_task_id(id) => {
            Some(vec![last - 2, last - 1, last])
        }
        // GitHub: the pod of a job is named after that of its runner.
        [_, .., set, "runner", runner, "workflow"] if is_random(set) && is_random(runner) => {
            Some(vec![last - 3, last - 1])
        }
        // Airflow: DAG-TASK-ID.
        [_, .., id] if container == Some(TASK_CONTAINER) && is_task_id(id) => Some(vec![last]),
        // Argo: WORKFLOW-RUN-TEMPLATE-HASH. A word with a digit is likelier to be the run than `https` is.
        [_, .., hash] if is_decimal_hash(hash) => {
            let is_run =
                |at: &usize| is_random(words[*at]) || is_scheduled_second(words[*at], seen);
            let run = (1..last).filter(is_run).max_by_key(|at| has_digit(words[*at]))?;
            Some(vec![run, last])
        }
        _ => None,
    }
}

/// The generated words in what stands before a pod's random characters.
fn in_the_owner(words: &[&str], seen: Period) -> Vec<usize> {
    let last = words.len() - 1;
    let is_scheduled = |word| is_scheduled_minute(word, seen) || is_scheduled_second(word, seen);
    match *words {
        [_, .., hash] if is_template_hash(hash) => {
            [in_a_deployment(&words[..last]), vec![last]].concat()
        }
        [_, .., time] if is_scheduled(time) => vec![last],
        // An indexed Job's pod keeps its index from run to run.
        [_, .., time, index] if is_scheduled(time) && is_number(index) => vec![last - 1],
        // GitHub: SCALESET-RANDOM-runner.
        [_, .., set, "runner"] if is_random(set) => vec![last - 1],
        _ => in_a_deployment(words),
    }
}

/// As [`in_the_owner`], where the last word may have lost its end.
fn in_a_cut_owner(words: &[&str], seen: Period) -> Vec<usize> {
    let last = words.len() - 1;
    match *words {
        [_, .., start] if is_start_of_hash(start) || is_start_of_minute(start, seen) => {
            [in_a_deployment(&words[..last]), vec![last]].concat()
        }
        _ => in_the_owner(words, seen),
    }
}

/// Knative makes a Deployment for each revision: SERVICE-00001-deployment.
fn in_a_deployment(words: &[&str]) -> Vec<usize> {
    let is_revision =
        |word: &str| word.len() == REVISION_DIGITS && word.starts_with('0') && is_number(word);
    match *words {
        [_, .., revision, "deployment"] if is_revision(revision) => {
            vec![words.len() - 2, words.len() - 1]
        }
        _ => Vec::new(),
    }
}

/// Splits a name that may have been cut into what was kept and the random characters.
fn split_cut_name(name: &str) -> Option<(&str, &str)> {
    name.split_at_checked(LONGEST_NAME - RANDOM_CHARS).filter(|(_, random)| is_random(random))
}

fn is_random(word: &str) -> bool {
    word.len() == RANDOM_CHARS && is_written_in(RANDOM_ALPHABET, word)
}

fn is_template_hash(word: &str) -> bool {
    let lengths = if is_number(word) { USUAL_HASH_CHARS } else { HASH_CHARS };
    lengths.contains(&word.len()) && is_written_in(HASH_ALPHABET, word)
}

fn is_start_of_hash(word: &str) -> bool {
    word.len() <= *HASH_CHARS.end() && is_written_in(HASH_ALPHABET, word)
}

fn is_decimal_hash(word: &str) -> bool {
    USUAL_HASH_CHARS.contains(&word.len()) && word.parse::<u32>().is_ok()
}

fn is_scheduled_minute(word: &str, seen: Period) -> bool {
    word.parse().is_ok_and(|minute| is_near(minute, seen))
}

fn is_start_of_minute(word: &str, seen: Period) -> bool {
    word.len() >= LEAST_MINUTE_DIGITS
        && is_scheduled_minute(&format!("{word:0<MINUTE_DIGITS$}"), seen)
}

/// Argo's CronWorkflows count in seconds, as CronJobs did before Kubernetes 1.21.
fn is_scheduled_second(word: &str, seen: Period) -> bool {
    word.parse::<u64>().is_ok_and(|second| second % 60 == 0 && is_near(second / 60, seen))
}

fn is_near(unix_minute: u64, seen: Period) -> bool {
    let earliest_unix_ns = seen.start_unix_ns.saturating_sub(LONGEST_RUN_NS);
    let latest_unix_ns = seen.end_unix_ns.saturating_add(MOST_SKEW_NS);
    (earliest_unix_ns..=latest_unix_ns).contains(&unix_minute.saturating_mul(MINUTE_NS))
}

fn is_spark_id(word: &str) -> bool {
    word.len() == SPARK_ID_DIGITS && word.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `postgres` has this form too, so it proves nothing by itself.
fn is_task_id(word: &str) -> bool {
    word.len() == TASK_ID_CHARS && word.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Whether a letter follows a digit more than once. People do that once, as in `k8snode1`.
fn is_jumbled(word: &str) -> bool {
    let pairs = word.as_bytes().windows(2);
    pairs.filter(|pair| pair[0].is_ascii_digit() && pair[1].is_ascii_alphabetic()).count() > 1
}

fn is_ordinal(word: &str) -> bool {
    word.len() <= MOST_ORDINAL_DIGITS && is_number(word)
}

fn is_number(word: &str) -> bool {
    is_written_in("0123456789", word)
}

fn has_digit(word: &str) -> bool {
    word.bytes().any(|byte| byte.is_ascii_digit())
}

fn is_written_in(alphabet: &str, word: &str) -> bool {
    !word.is_empty() && word.chars().all(|character| alphabet.contains(character))
}
