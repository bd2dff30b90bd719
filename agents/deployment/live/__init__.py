"""A deployment that logs its own episodes, joins their rewards and learns from them.

account     The rules of one episode: what it takes, and when it is settled
inputs      Checking what a server passes in
packing     The stored form of an event's contents
facts       What the first episodes fix for all later ones
traffic     `act` and `reward`, which append events
places      How far the episodes have been learnt from and pruned
assembly    Settled episodes as `Episodes`
agent       How the agent starts, is stored and follows a rollback
learning    Running the agent on those, and committing its decisions
watch_feed  Handing them to the watch
curve       The learning curve, from the record
counts      The figures for whoever is on call
pruning     Exporting old episodes, and removing them
portable    All of this in a saved zip
service     These parts together, as `SafeDeployment` uses them

What `deploy` fixed, and where learning stands, are in `live_terms` beside this package.
"""
