//! The attributes that say whose figures these are.

use cgmeter_model::{Attribute, AttributeValue, CgroupPath, Workload};
use opentelemetry::{Array, KeyValue, Value};
use uuid::{Uuid, uuid};

/// The namespace of our version 5 UUIDs. Changing it would rename every series.
const NAMESPACE: Uuid = uuid!("5b0f3c0e-6d0a-4c53-9a52-7c1de0a3b8f1");

/// What all of this agent's resources share.
pub struct Node {
    pub name: String,
    attributes: Vec<KeyValue>,
}

impl Node {
    /// `extra` has the user's attributes, which override the defaults.
    pub fn new(name: String, cpu_model: Option<String>, extra: Vec<KeyValue>) -> Self {
        let mut attributes = vec![KeyValue::new("service.name", "cgmeter")];
        attributes.extend(cpu_model.map(|model| KeyValue::new("host.cpu.model.name", model)));
        overlay(&mut attributes, extra);
        overlay(&mut attributes, [KeyValue::new("host.name", name.clone())]);
        Self { name, attributes }
    }

    pub fn workload(&self, workload: &Workload) -> Vec<KeyValue> {
        let path = workload.path();
        let identity = path.map_or(workload.name.as_bytes(), CgroupPath::as_bytes);
        // A renamed workload needs a new id, because the series of its old name end only after
        // those of the new one have begun.
        let suffix =
            if workload.renames == 0 { String::new() } else { format!("\0{}", workload.name) };
        let mut attributes = self.with_instance_id(&[identity, suffix.as_bytes()].concat());

        let mut own = Vec::new();
        if let Some(path) = path {
            own.push(KeyValue::new("cgmeter.cgroup.path", path.to_string()));
        }
        let is_in_pod = workload.attribute("cgmeter.pod.qos").is_some()
            || workload.attribute("k8s.pod.name").is_some();
        if is_in_pod {
            own.push(KeyValue::new("k8s.node.name", self.name.clone()));
        }
        own.push(KeyValue::new("cgmeter.workload.kind", workload.kind.clone()));
        own.push(KeyValue::new("cgmeter.workload.name", workload.name.clone()));
        own.extend(workload.attributes.iter().map(key_value));
        overlay(&mut attributes, own);
        attributes
    }

    pub fn agent(&self) -> Vec<KeyValue> {
        let mut attributes = self.with_instance_id(b"agent");
        overlay(&mut attributes, [KeyValue::new("service.version", env!("CARGO_PKG_VERSION"))]);
        attributes
    }

    /// The shared attributes, and a `service.instance.id` made from `identity`. Prometheus tells
    /// resources apart by that id alone. No two ids collide, because only a path starts with a
    /// slash, and neither the node's name nor a path can hold a NUL.
    fn with_instance_id(&self, identity: &[u8]) -> Vec<KeyValue> {
        let id = Uuid::new_v5(&NAMESPACE, &[self.name.as_bytes(), b"\0", identity].concat());
        let mut attributes = self.attributes.clone();
        overlay(&mut attributes, [KeyValue::new("service.instance.id", id.to_string())]);
        attributes
    }
}

fn key_value((key, value): &Attribute) -> KeyValue {
    let value = match value.clone() {
        AttributeValue::Text(text) => text.into(),
        AttributeValue::List(items) => {
            Value::Array(Array::String(items.into_iter().map(Into::into).collect()))
        }
    };
    KeyValue::new(key.clone(), value)
}

/// Adds `overrides`, each of which replaces any attribute with the same key.
fn overlay(attributes: &mut Vec<KeyValue>, overrides: impl IntoIterator<Item = KeyValue>) {
    for added in overrides {
        attributes.retain(|attribute| attribute.key != added.key);
        attributes.push(added);
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::Key;

    use super::*;

    fn value(attributes: &[KeyValue], key: &str) -> String {
        let matching: Vec<_> = attributes.iter().filter(|pair| pair.key.as_str() == key).collect();
        assert_eq!(matching.len(), 1, "{key}");
        matching[0].value.to_string()
    }

    #[test]
    fn users_add_attributes_but_cannot_replace_an_identity() {
        let keys = ["service.name", "zone", "service.instance.id", "cgmeter.cgroup.path"];
        let node = Node::new("n1".into(), None, keys.map(|key| KeyValue::new(key, "mine")).into());
        let attributes = node.workload(&Workload::new(Key::Cgroup("/web".into())));
        // The id is what Python's `uuid5(NAMESPACE, "n1\0/web")` gives.
        let expected = ["mine", "mine", "9f7d6756-ee26-51e2-8e3d-1b7fe122806c", "/web"];
        assert_eq!(keys.map(|key| value(&attributes, key)), expected);
    }
}
