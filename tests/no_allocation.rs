//! Once a thread has warmed up, publishing to callbacks does not touch the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use pubsub::{Broker, Client, Message};

thread_local! {
    // Per thread, because tests run side by side.
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static DELIVERIES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system allocator does the work, and counting allocates nothing.
// The provided `realloc` and `alloc_zeroed` go through `alloc`, so they are counted too.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises about `layout` are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System.alloc` with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn allocations_during(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

fn counting_client(broker: &Broker) -> Client {
    broker.client(|_: &Message| DELIVERIES.set(DELIVERIES.get() + 1))
}

/// Warms up on a few channels and measures on two hundred, so remembering results is not enough.
#[track_caller]
fn assert_no_allocation(broker: &Broker, channel: impl Fn(usize) -> String, receivers: usize) {
    let channels: Vec<String> = (1000..1200).map(channel).collect();
    let publish_to = |channels: &[String]| {
        for channel in channels {
            let before = DELIVERIES.get();
            assert_eq!(broker.publish(channel, [7; 64]).unwrap(), receivers);
            assert_eq!(DELIVERIES.get() - before, receivers);
        }
    };
    publish_to(&channels[..4]);
    assert_eq!(allocations_during(|| publish_to(&channels)), 0);
}

#[test]
fn the_counter_sees_an_allocation() {
    assert_eq!(allocations_during(|| drop(black_box(Box::new(1)))), 1);
}

#[test]
fn publishing_to_a_channels_callbacks_allocates_nothing() {
    for subscribers in [0, 1, 100] {
        let broker = Broker::new();
        let clients: Vec<_> = (0..subscribers).map(|_| counting_client(&broker)).collect();
        for client in &clients {
            for n in 1000..1200 {
                client.subscribe(format!("news.{n}")).unwrap();
            }
        }
        assert_no_allocation(&broker, |n| format!("news.{n}"), subscribers);
    }
}

#[test]
fn publishing_to_redis_patterns_allocates_nothing() {
    let broker = Broker::new();
    let client = counting_client(&broker);
    let matching = ["sensor.*", "*.temp", "*.17.*", "s?nsor.*.[0-9]7.*p", "*"];
    for pattern in matching.iter().chain(&["sensor.*.18.*", "*.humidity"]) {
        client.psubscribe(pattern).unwrap();
    }
    assert_no_allocation(&broker, |n| format!("sensor.{n}.17.temp"), matching.len());
}

#[test]
fn publishing_to_path_patterns_allocates_nothing() {
    let broker = Broker::new();
    let client = counting_client(&broker);
    let matching = ["logs/**", "**/*.{png,jpg}", "*/*/[a-z]*/*", "{logs,l*}/**/café/*", "**"];
    for pattern in matching.iter().chain(&["logs/*", "**/*.gif"]) {
        client.path_subscribe(pattern).unwrap();
    }
    assert_no_allocation(&broker, |n| format!("logs/{n}/café/a.png"), matching.len());
}

#[test]
fn publishing_to_patterns_that_differ_in_classes_allocates_nothing() {
    let broker = Broker::new();
    let client = counting_client(&broker);
    for name in ["[Aa][Dd][Aa]", "[Aa][Dd][Oo]", "[^a]?[a-c]", "[^a]?[d-f]"] {
        client.psubscribe(format!("*/{name}/*")).unwrap();
        client.path_subscribe(format!("**/{name}/**")).unwrap();
    }
    assert_no_allocation(&broker, |n| format!("café/Ada/{n}"), 4);
}

#[test]
fn a_long_channel_that_matches_hundreds_of_patterns_allocates_nothing() {
    let broker = Broker::new();
    let client = counting_client(&broker);
    for level in 0..100 {
        client.psubscribe(format!("*/level{level}/*")).unwrap();
        client.path_subscribe(format!("**/level{level}/**")).unwrap();
    }
    let levels: String = (0..100).map(|level| format!("level{level}/")).collect();
    assert_no_allocation(&broker, |n| format!("root/{levels}{n}"), 200);
}
