//! Bounds the connections of the main thread, and what each of its clients may cost.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_local};

use super::budget::Budget;

const MOST_CONNECTIONS: usize = 32;

/// With one connection too many, we wait this long before we close one. That lets those that have just
/// come show what they want, and slows down clients that reconnect as fast as they are closed.
const CROWDED_DELAY: Duration = Duration::from_millis(2);

/// The share of a CPU that one client may take. A scraper's is far above what the largest host's page
/// needs, because a scrape that times out is lost.
const SCRAPER_SHARE: f64 = 0.5;
const OTHER_SHARE: f64 = 0.2;

/// This pays for several scrapes of the largest host at full speed.
const MOST_SAVINGS: Duration = Duration::from_secs(10);

/// The open connections, the oldest first.
#[derive(Default)]
pub struct Connections(Vec<(Rc<Cell<Group>>, JoinHandle<()>)>);

/// Room is made at the cost of the largest group, so that no group can push another out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// Connections whose requests have yet to arrive
    Silent,
    /// Readers of the history who are being turned away
    Refused,
    Of(Client),
}

/// All local clients have one address, so they are also told apart by what they ask for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Client {
    pub address: IpAddr,
    pub wants_metrics: bool,
    pub is_scraper: bool,
}

/// The budgets of the clients that have lately cost anything.
#[derive(Default)]
pub struct ClientBudgets(RefCell<HashMap<Client, Rc<Budget>>>);

impl Connections {
    /// Starts the task that `serve` makes. The task is to say which group it turns out to be in.
    pub async fn add<F>(&mut self, serve: impl FnOnce(Rc<Cell<Group>>) -> F)
    where
        F: Future<Output = ()> + 'static,
    {
        let group = Rc::new(Cell::new(Group::Silent));
        self.0.push((group.clone(), spawn_local(serve(group))));
        if self.is_crowded() {
            tokio::time::sleep(CROWDED_DELAY).await;
        }
        if self.is_crowded()
            && let Some(at) = self.oldest_of_the_largest_group()
        {
            let (_, task) = self.0.remove(at);
            task.abort();
            // Its descriptor must be closed before another is opened.
            let _ = task.await;
        }
    }

    fn is_crowded(&mut self) -> bool {
        self.0.retain(|(_, task)| !task.is_finished());
        self.0.len() > MOST_CONNECTIONS
    }

    fn oldest_of_the_largest_group(&self) -> Option<usize> {
        let groups = Vec::from_iter(self.0.iter().map(|(group, _)| group.get()));
        let size_of = |group: Group| groups.iter().filter(|other| **other == group).count();
        (0..groups.len()).min_by_key(|at| Reverse(size_of(groups[*at])))
    }
}

impl ClientBudgets {
    pub fn of(&self, client: Client) -> Rc<Budget> {
        let mut budgets = self.0.borrow_mut();
        // A full budget that is not in use is no different from a new one.
        budgets.retain(|_, budget| Rc::strong_count(budget) > 1 || !budget.is_full());
        let share = if client.is_scraper { SCRAPER_SHARE } else { OTHER_SHARE };
        budgets.entry(client).or_insert_with(|| Budget::new(share, MOST_SAVINGS).into()).clone()
    }
}
