'use strict';
// A GraphQL server over WebSocket.

const { buildSchema } = require('graphql');
const { withFilter } = require('graphql-subscriptions');
const { useServer } = require('graphql-ws/use/ws');
const { PubSub } = require('libpubsub/graphql');
const { WebSocketServer } = require('ws');
const { serveTest } = require('./worker');

const schema = buildSchema(`
  type Query { unused: Int }
  type Mutation { say(room: String!, text: String!): Boolean }
  type Subscription { said(room: String!): String }
`);

serveTest((broker, server) => {
  const pubsub = new PubSub(broker);
  schema.getMutationType().getFields().say.resolve = (_, { room, text }) => pubsub.publish('SAID', { room, said: text });
  schema.getSubscriptionType().getFields().said.subscribe = withFilter(
    () => pubsub.asyncIterableIterator('SAID'),
    (event, { room }) => event.room === room,
  );
  useServer({ schema }, new WebSocketServer({ server }));
  return { pubsub };
});
