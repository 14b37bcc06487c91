"""Select the features of the diabetes data (Efron et al., 2004) by cross-validation."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import jaxreg
from jaxreg import linear

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X, X_test, y, y_test = train_test_split(X, y, random_state=0)

penalties = {
    "lasso": jaxreg.L1,
    "elastic net": lambda s: jaxreg.L1(s) + jaxreg.L2(s / 50),
    "MCP": jaxreg.MCP,
}
for name, make_penalty in penalties.items():
    result = linear.cross_validate(X, y, make_penalty, standardize=True, num_strengths=20)
    rmse = np.sqrt(np.mean((result.one_se.predict(X_test) - y_test.to_numpy()) ** 2))
    print(f"\n{name}: strength {result.one_se_strength:.3g}, held-out RMSE {rmse:.1f}")
    print(result.one_se)
print(f"\nCross-validation of {name}:\n{result}")
