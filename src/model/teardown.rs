//! Publishing against freeing a client. Each outcome says how often the callbacks ran.

use std::sync::{Arc, Mutex};

use super::check::{check_both_fences, spawn};
use super::fixtures::warm_broker;
use super::probe::{Probe, subscriber, subscriber_with};
use crate::{Broker, Client, Freed, Message};

/// A client that the first callback to get here frees. Its locks are hidden from loom, and are never
/// held while another thread runs.
#[derive(Default)]
struct Victim {
    client: Mutex<Option<Client>>,
    freed: Mutex<Option<Freed>>,
}

impl Victim {
    fn set(&self, client: Client) {
        *self.client.lock().unwrap() = Some(client);
    }

    fn take(&self) -> Option<Client> {
        self.client.lock().unwrap().take()
    }

    fn free(&self) {
        if let Some(freed) = self.take().map(Client::free) {
            *self.freed.lock().unwrap() = Some(freed);
        }
    }

    fn freer(self: &Arc<Self>) -> impl Fn(&Message) + Send + Sync + use<> {
        let this = self.clone();
        move |_| this.free()
    }

    fn freed(&self) -> Option<Freed> {
        *self.freed.lock().unwrap()
    }
}

fn publish_elsewhere(broker: &Broker, channel: &'static str) -> loom::thread::JoinHandle<usize> {
    let broker = broker.clone();
    spawn(move || broker.publish(channel, "").unwrap())
}

/// Publishes here while another thread frees the clients, in order.
fn publish_against_free(broker: &Broker, channel: &str, clients: Vec<(Client, Arc<Probe>)>) -> Vec<usize> {
    let probes: Vec<_> = clients.iter().map(|(_, probe)| probe.clone()).collect();
    let freer = spawn(move || clients.into_iter().for_each(|(client, probe)| probe.free(client)));
    broker.publish(channel, "").unwrap();
    freer.join().unwrap();
    probes.iter().map(|probe| probe.calls()).collect()
}

#[test]
fn free_waits_for_a_lone_subscriber() {
    check_both_fences(2, &[0, 1], || {
        let broker = warm_broker();
        publish_against_free(&broker, "a", vec![subscriber(&broker, "a")])[0]
    });
}

#[test]
fn free_waits_for_a_pattern_subscriber() {
    check_both_fences(2, &[0, 1], || {
        let broker = warm_broker();
        let (callback, probe) = Probe::around(|_| ());
        let client = broker.client(callback);
        client.psubscribe("a*").unwrap();
        publish_against_free(&broker, "a", vec![(client, probe)])[0]
    });
}

#[test]
fn free_waits_for_the_first_publish_of_a_thread() {
    check_both_fences(2, &[0, 1], || {
        let broker = Broker::new();
        let (client, probe) = subscriber(&broker, "a");
        let publisher = publish_elsewhere(&broker, "a");
        probe.free(client);
        publisher.join().unwrap();
        probe.calls()
    });
}

#[test]
fn free_waits_for_one_of_a_list_and_the_others_miss_nothing() {
    check_both_fences(2, &[[1, 0, 1], [1, 1, 1]], || {
        let broker = warm_broker();
        let [first, middle, last] = [(); 3].map(|()| subscriber(&broker, "a"));
        let calls = publish_against_free(&broker, "a", vec![middle]);
        [first.1.calls(), calls[0], last.1.calls()]
    });
}

#[test]
fn free_waits_for_a_publisher_that_walks_a_replaced_list() {
    check_both_fences(2, &[vec![0, 0], vec![0, 1], vec![1, 0], vec![1, 1]], || {
        let broker = warm_broker();
        // Freeing the first replaces the list with the second alone.
        publish_against_free(&broker, "a", vec![subscriber(&broker, "a"), subscriber(&broker, "a")])
    });
}

#[test]
fn free_waits_for_a_callback_of_a_nested_publish() {
    check_both_fences(2, &[0, 1], || {
        let broker = warm_broker();
        let handle = broker.clone();
        let _relay = subscriber_with(&broker, "a", move |_| _ = handle.publish("b", "").unwrap());
        publish_against_free(&broker, "a", vec![subscriber(&broker, "b")])[0]
    });
}

#[test]
fn free_waits_for_two_publishers() {
    check_both_fences(1, &[0, 1, 2], || {
        let broker = warm_broker();
        let (client, probe) = subscriber(&broker, "a");
        let other = publish_elsewhere(&broker, "a");
        publish_against_free(&broker, "a", vec![(client, probe.clone())]);
        other.join().unwrap();
        probe.calls()
    });
}

#[test]
fn a_free_that_does_not_wait_is_finished_by_the_publisher() {
    check_both_fences(2, &[(0, true), (0, false), (1, true), (1, false)], || {
        let broker = warm_broker();
        let (client, probe) = subscriber(&broker, "a");
        let seen = probe.clone();
        let freer = spawn(move || {
            client.free_nowait();
            seen.is_destroyed()
        });
        broker.publish("a", "").unwrap();
        let at_once = freer.join().unwrap();
        assert!(probe.is_destroyed(), "a callback was never destroyed");
        (probe.calls(), at_once)
    });
}

#[test]
fn a_free_that_does_not_wait_is_finished_by_the_last_of_two_publishers() {
    check_both_fences(2, &[1, 2], || {
        let (broker, victim) = (warm_broker(), Arc::<Victim>::default());
        let own = victim.clone();
        let (client, probe) = subscriber_with(&broker, "a", move |_| own.take().map_or((), Client::free_nowait));
        victim.set(client);
        let other = publish_elsewhere(&broker, "a");
        broker.publish("a", "").unwrap();
        other.join().unwrap();
        assert!(probe.is_destroyed(), "a callback was never destroyed");
        probe.calls()
    });
}

#[test]
fn a_callback_frees_its_own_client_while_another_thread_calls_it() {
    check_both_fences(2, &[1, 2], || {
        let (broker, victim) = (warm_broker(), Arc::<Victim>::default());
        let (client, probe) = subscriber_with(&broker, "a", victim.freer());
        victim.set(client);
        let other = publish_elsewhere(&broker, "a");
        broker.publish("a", "").unwrap();
        other.join().unwrap();
        assert_eq!(victim.freed(), Some(Freed::Deferred));
        assert!(probe.is_destroyed(), "a callback was never destroyed");
        probe.calls()
    });
}

#[test]
fn two_callbacks_free_each_other_and_at_most_one_is_deferred() {
    let (done, deferred) = (Some(Freed::Done), Some(Freed::Deferred));
    check_both_fences(2, &[[done, None], [None, done], [done, deferred], [deferred, done]], || {
        let (broker, victims) = (warm_broker(), <[Arc<Victim>; 2]>::default());
        let probes = [("a", 0), ("b", 1)].map(|(channel, own)| {
            let (client, probe) = subscriber_with(&broker, channel, victims[1 - own].freer());
            victims[own].set(client);
            probe
        });
        let other = publish_elsewhere(&broker, "b");
        broker.publish("a", "").unwrap();
        other.join().unwrap();
        let outcome = victims.each_ref().map(|victim| victim.freed());
        assert_eq!(probes.map(|probe| probe.is_destroyed()), outcome.map(|freed| freed.is_some()));
        victims.iter().for_each(|victim| victim.free());
        outcome
    });
}
