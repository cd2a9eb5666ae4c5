"""`doctor --burn-in`: a matrix product on every host, and then a collective in pairs.

`trial` leads it and `verdict` judges it. On each host a `bench` runs `load`, which is the only user of torch.
The hosts are reached by their doctors in `among_doctors`, or through a running Ray in `through_ray`.
"""
