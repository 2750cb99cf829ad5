//! From the kernel's readings to the rows of an interval: whose usage each is, what the counts
//! come to, and who is to blame for each wait. Time comes in as an argument, and nothing here
//! does I/O.

mod accounts;
mod blame;
pub mod connections;
mod estimate;
pub mod interrupts;
pub mod look_budget;
mod places;
pub mod quota;
pub mod replies;
pub mod stalls;
mod tasks;
#[cfg(test)]
mod tests;
mod unreported;

pub use self::accounts::{Accounts, Policy};
pub use self::estimate::frozen_events;
pub use self::tasks::Tasks;
