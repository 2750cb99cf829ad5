//! An event's count in its own unit, as the table, JSON and CSV show it.

use cgmeter_model::text::escape_controls;
use cgmeter_model::{EventInfo, Row, Schema, Usage};
use serde_json::{Map, Value, json};

use super::figures::count;

/// From this amount up, decimals would only make a table wider.
const LEAST_WITHOUT_DECIMALS: f64 = 1000.0;

/// The events that this row can have, by name. One that was not counted is `null`.
pub fn to_json(schema: &Schema, row: &Row) -> Value {
    let mut events = Map::new();
    for (index, event) in schema.events.iter().enumerate() {
        if event.scope == row.workload.scope() {
            events.insert(event.name.clone(), event_json(event, &row.usage, index));
        }
    }
    Value::Object(events)
}

fn event_json(event: &EventInfo, usage: &Usage, index: usize) -> Value {
    let Some((amount, coverage)) = amount_and_coverage(event, usage, index) else {
        return Value::Null;
    };
    let mut fields = json!({ "count": amount, "coverage": coverage });
    if !event.unit.is_empty() {
        fields["unit"] = json!(event.unit);
    }
    if let Some(level) = event.cache_level {
        fields["level"] = json!(level);
    }
    fields
}

/// The amount stays a whole number unless the event has a scale.
pub fn amount_and_coverage(event: &EventInfo, usage: &Usage, index: usize) -> Option<(Value, f64)> {
    let totals = usage.event(index)?;
    let amount =
        if event.scale == 1.0 { json!(totals.count) } else { json!(event.amount(totals.count)) };
    Some((amount, usage.coverage(totals)))
}

/// An event's amount and unit, short enough for a table.
pub fn brief_amount(event: &EventInfo, raw_count: u64) -> String {
    let amount = event.amount(raw_count);
    let needs_decimals = amount < LEAST_WITHOUT_DECIMALS && amount.fract() != 0.0;
    let number = if needs_decimals { format!("{amount:.2}") } else { count(amount as u64) };
    format!("{number} {}", escape_controls(&event.unit)).trim_end().to_owned()
}
