//! Kills, pauses, refusals and churn in a seeded order. `CHAOS_SEED` and `CHAOS_ROUNDS` choose another run.

use std::collections::BTreeSet;

use super::*;

const CLIENTS: usize = 4;
const NAMES: usize = 12;

/// Subscription `n` is to the channel `n/x` alone, in one of the three ways.
fn change(mailbox: &Mailbox, name: usize, subscribes: bool) {
    match (name % 3, subscribes) {
        (0, true) => mailbox.subscribe(format!("{name}/x")),
        (0, false) => mailbox.unsubscribe(format!("{name}/x")),
        (1, true) => mailbox.psubscribe(format!("{name}/?")),
        (1, false) => mailbox.punsubscribe(format!("{name}/?")),
        (_, true) => mailbox.path_subscribe(format!("{name}/*")),
        (_, false) => mailbox.path_unsubscribe(format!("{name}/*")),
    }
    .unwrap();
}

/// What waits in the mailbox, which must be in order and never twice.
fn numbers(mailbox: &Mailbox) -> Vec<u64> {
    let messages = std::iter::from_fn(|| mailbox.try_receive().ok());
    let heard: Vec<u64> = messages.map(|it| str::from_utf8(it.data()).unwrap().parse().unwrap()).collect();
    assert!(heard.is_sorted_by(|earlier, later| earlier < later), "{heard:?}");
    heard
}

struct Client {
    mailbox: Mailbox,
    held: BTreeSet<usize>,
    /// What it has held since the round began, when the server was known to hold it too.
    steady: BTreeSet<usize>,
    gaps: u64,
}

struct Chaos {
    random: fastrand::Rng,
    server: RedisServer,
    broker: Watched,
    clients: Vec<Client>,
    /// The messages that others published in this round: a name and a number.
    sent: Vec<(usize, u64)>,
    numbered: u64,
    /// How many the broker itself published in this round, and a mailbox that always wants them.
    published: usize,
    echoes: Mailbox,
    echo_gaps: u64,
    missed: usize,
    rounds_without_gap: usize,
}

impl Chaos {
    fn churn(&mut self) {
        for _ in 0..self.random.usize(..8) {
            let (client, name) = (&mut self.clients[self.random.usize(..CLIENTS)], self.random.usize(..NAMES));
            let subscribes = !client.held.remove(&name) && client.held.insert(name);
            client.steady.remove(&name);
            change(&client.mailbox, name, subscribes);
            (self.numbered, self.published) = (self.numbered + 1, self.published + 1);
            self.broker.publish("own", self.numbered.to_string()).unwrap();
            // These come and go.
            subscribed(&self.broker, &format!("passing {}", self.random.u32(..))).close();
        }
    }

    /// Publishes to every name from outside, and returns the server's counts.
    fn publish(&mut self) -> Vec<i64> {
        let mut other = self.server.connect();
        let counts = (0..NAMES).map(|name| {
            self.numbered += 1;
            self.sent.push((name, self.numbered));
            other.call(&["PUBLISH", &format!("{name}/x"), &self.numbered.to_string()]).integer()
        });
        counts.collect()
    }

    fn strike(&mut self) {
        let mut admin = self.server.connect();
        let fault = self.random.usize(..7);
        match fault {
            0 => {
                self.server.stop();
                self.churn();
                self.server.restart();
            }
            1 => drop(admin.call(&["CLIENT", "KILL", "USER", "app"])),
            2 => {
                self.server.pause();
                self.churn();
                std::thread::sleep(HEARTBEAT * self.random.u32(..4));
                self.server.resume();
            }
            3 | 4 => {
                // The script may catch the link as it comes back.
                if fault == 4 {
                    admin.call(&["CLIENT", "KILL", "USER", "app"]);
                }
                let _busy = Busy::begin(&self.server);
                self.churn();
                std::thread::sleep(Duration::from_millis(self.random.u64(..200)));
            }
            5 => {
                admin.call(&["ACL", "SETUSER", "app", "-subscribe", "-psubscribe"]);
                self.churn();
                self.publish();
                admin.call(&["ACL", "SETUSER", "app", "+subscribe", "+psubscribe"]);
            }
            _ => self.churn(),
        }
    }

    /// Waits for the link to heal by itself, and checks what the round has cost.
    fn check(&mut self) {
        let held: BTreeSet<_> = self.clients.iter().flat_map(|client| client.held.iter().copied()).collect();
        let mut channels: Vec<_> = held.iter().filter(|name| *name % 3 == 0).map(|name| format!("{name}/x")).collect();
        channels.sort();
        let (mut admin, patterns) = (self.server.connect(), (held.len() - channels.len()) as i64);
        channels.push("own".into());
        let mut is_exact = || server_channels(&mut admin) == channels && server_patterns(&mut admin) == patterns;
        eventually(&mut is_exact);
        self.clients.iter().for_each(|client| client.mailbox.flush(PATIENCE).unwrap());
        let has_failed = self.broker.flush(PATIENCE).is_err();
        self.broker.flush(PATIENCE).unwrap();
        assert!(is_exact());
        let healed = self.numbered;
        assert_eq!(self.publish(), (0..NAMES).map(|name| i64::from(held.contains(&name))).collect::<Vec<_>>());
        self.broker.flush(PATIENCE).unwrap();

        let echoed = numbers(&self.echoes);
        let has_gap = std::mem::replace(&mut self.echo_gaps, self.echoes.gaps()) < self.echo_gaps;
        assert!(echoed.len() == std::mem::take(&mut self.published) || has_failed || has_gap, "our own were lost");
        self.rounds_without_gap += usize::from(!has_gap);

        for client in &mut self.clients {
            let heard = numbers(&client.mailbox);
            let has_gap = std::mem::replace(&mut client.gaps, client.mailbox.gaps()) < client.gaps;
            for (name, number) in self.sent.iter().filter(|(_, number)| !heard.contains(number)) {
                assert!(!client.held.contains(name) || *number <= healed, "deaf to {name}");
                assert!(!client.steady.contains(name) || has_gap, "{number} was lost in silence");
                self.missed += usize::from(client.steady.contains(name));
            }
            client.steady = client.held.clone();
        }
        self.sent.clear();
    }
}

#[test]
#[ignore = "slow"]
fn after_every_round_the_server_holds_our_subscriptions_and_every_loss_was_told() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    let (seed, rounds) = (setting("CHAOS_SEED", 1), setting("CHAOS_ROUNDS", 30));
    let server = RedisServer::start(&["--user", "app", "on", ">sesame", "&*", "+@all"]);
    let broker = Watched::connect_with(&with_login(&server, "app:sesame"), ConnectOptions::new().heartbeat(HEARTBEAT));
    let client = |mailbox| Client { mailbox, held: BTreeSet::new(), steady: BTreeSet::new(), gaps: 0 };
    let clients = (0..CLIENTS).map(|_| client(broker.mailbox(MailboxOptions::new()))).collect();
    let (random, echoes) = (fastrand::Rng::with_seed(seed), subscribed(&broker, "own"));
    broker.flush(PATIENCE).unwrap();
    let (sent, numbered, published, echo_gaps, missed, rounds_without_gap) = Default::default();
    let mut chaos = Chaos {
        random,
        server,
        broker,
        clients,
        sent,
        numbered,
        published,
        echoes,
        echo_gaps,
        missed,
        rounds_without_gap,
    };
    for round in 0..rounds {
        println!("seed {seed}, round {round}");
        for _ in 0..chaos.random.usize(1..4) {
            chaos.publish();
            chaos.strike();
            chaos.publish();
        }
        chaos.check();
    }
    assert!(chaos.missed > 0, "no fault cost a message, so nothing was shown");
    assert!(chaos.rounds_without_gap > 0, "a gap in every round would cover anything");
}
