//! Every threshold that a verdict, a culprit or a piece of advice depends on, with its reason.

// Whether a loss is harm.

/// The share of the time that a workload must lose. Less is within the noise of any shared host, and
/// an idle daemon loses less whatever runs beside it.
pub const LEAST_LOSS: f64 = 0.04;

/// The share of its time awake that it must lose to a limit, in long waits, or as a service on full
/// CPUs. A loss of a sixth of it made a service's p99 eight times as long.
pub const NOTICEABLE: f64 = 0.1;

/// The share of its time awake that it must lose in any other way. Up to here it pays the ordinary
/// price of sharing a host.
pub const COSTLY: f64 = 0.25;

/// The share of a CPU below which a workload only keeps house, so that brief waits delay nobody.
/// It is also the least slowdown that is worth a verdict.
pub const LEAST_USE: f64 = 0.01;

// What is normal work.

/// A resource that is used more than this has nothing to spare. From here on a queue for CPUs grows
/// steeply, and reclaim, which frees memory in batches, keeps it no fuller.
pub const FULL: f64 = 0.85;

/// A shorter wait is less than a time slice, so the task ahead left the CPU of its own accord.
pub const BRIEF_WAIT_NS: u64 = 1_000_000;

/// With CPU to spare, the scheduler still lets a task wait out a slice and a tick, but no longer.
pub const LONG_WAIT_NS: u64 = 8_000_000;

/// Builds and compressors start up to about four threads for each CPU on purpose. More than this
/// many runnable ones only slow each other.
pub const OVERSUBSCRIBED: f64 = 5.0;

/// Flash and network disks in good health answer sooner. Only a workload's past can show that a
/// quicker request is slow.
pub const SLOW_REQUEST_NS: u64 = 2_000_000;

/// A workload that runs this long between sleeps is working through a job, and serves no requests.
pub const BATCH_RUN_NS: u64 = 10_000_000;

/// A child process that fails sooner is a command in a script, and no server.
pub const SERVER_LIFE_NS: u64 = 1_000_000_000;

// Waits for replies.

/// At least this many must be waiting on average. Samples a few times a second cannot tell fewer from
/// chance.
pub const LEAST_WAITING: f64 = 0.5;

/// This many at a time are a queue: one is served, and another waits for it.
pub const QUEUE_LENGTH: f64 = 2.0;

/// A quicker reply is within a jiffy on some kernels, and no user could tell it from an instant one.
pub const SLOW_REPLY_NS: u64 = 10_000_000;

/// With no past, only a reply that a person would notice is taken as slow for no other reason.
pub const PLAINLY_SLOW_REPLY_NS: u64 = 100_000_000;

/// A call that takes this long holds up all that queues behind it, however few such calls there are.
pub const HUNG_REPLY_NS: u64 = 1_000_000_000;

// What is usual.

/// A figure is usually at the level that it kept for all but this share of its past. A median would
/// make an incident usual as soon as it had lasted as long as the calm before it.
pub const USUAL_QUANTILE: f64 = 0.25;

/// A workload's own past is long enough to call a problem standing after this. Until then, one that
/// it has had since it was deployed is news.
pub const SETTLED_NS: u64 = 600_000_000_000;

/// A loss has risen if it is this many times the usual one. Load alone moves it by less.
pub const RISE: f64 = 3.0;

/// One use of the CPUs, or one weight, is clearly larger than another at this factor.
pub const CLEARLY_MORE: f64 = 2.0;

// Who is to blame for a loss.

/// A party that holds this share of a resource has more than all the others together.
pub const MOST: f64 = 0.5;

/// A party is a rival once it uses this many times as much as the victim. Two equals that share a
/// resource hold each other back, and neither is the culprit.
pub const RIVALRY: f64 = 3.0;

/// What comes to less than this share of a stall does not explain it, as a few quick writes to a log
/// do not. It is low, since many threads can wait for one request.
pub const LEAST_EXPLAINED: f64 = 0.125;

/// A disk may well serve this many requests at once and delay none, so fewer make only a guess.
pub const SHALLOW_QUEUE: f64 = 4.0;

/// Among several that caused a loss, one is named only with this share. Removing a smaller one would
/// change little.
pub const CULPRIT_SHARE: f64 = 0.3;

/// A cgroup that is gone within this time cannot be acted on by name. It is over one default interval,
/// since an end is known only by its interval.
pub const BRIEF_JOB_NS: u64 = 15_000_000_000;

/// This many brief jobs below one cgroup are one workload, and this many like incidents are one
/// standing problem.
pub const MANY: usize = 5;

// Incidents and advice.

/// An incident goes on across this many calm windows, so that one which wavers is listed once.
pub const CALM_WINDOWS: u64 = 3;

/// Advice gives this many times what was seen to be wanted, since demand is uneven.
pub const HEADROOM: f64 = 1.25;

/// Advice raises a limit by at most this factor if the demand behind it may have no end.
pub const LARGEST_STEP: f64 = 4.0;
